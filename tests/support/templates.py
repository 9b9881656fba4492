"""Chat templates that treat tools and reasoning as those of well-known models do."""


def _turns(calls, tools="{{ tools | tojson }}", results="{{ m.content }}", before="", opening=""):
    return (
        "{% if tools %}<|turn|>tools\n" + tools + "<|end|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}{{ '\n' }}" + before +
        "{% if m.role == 'tool' %}" + results + "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ '\n' }}" + opening + "{% endif %}"
    )  # fmt: skip


def _each(call, separator="{{ '\n' if m.content or not loop.first }}"):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + separator + call + "{% endfor %}"


def _hermes(arguments):
    call = '{"name": "{{ f.name }}", "arguments": ' + arguments + "}"
    return _each(f"<tool_call>\n{call}\n</tool_call>")


_NINE = "{{ raise_exception('ids have 9 characters') if ID | length != 9 }}"
_ALTERNATION = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('roles must alternate') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ raise_exception('a message is empty') if not m.content }}{% endfor %}"
)
_MISTRAL_RESULT = _NINE.replace("ID", "m.tool_call_id") + "{{ m.tool_call_id }} {{ m.content }}"

QWEN3 = _turns(
    _hermes("{{ f.arguments | tojson }}"),
    # Reasoning is kept only until a user speaks again.
    before="{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute="
    "'role') %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}",
    opening="{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
)
_RESULT = "<tool_response>\n{{ m.content }}\n</tool_response>"
# As Qwen3's does, it takes a user's turn in a result's tags for a result, and finds the reasoning
# in an assistant's content. As Qwen3-Coder's does, it writes the keys of a schema as tags.
INSPECTING = (
    "{% set last = namespace(question=0) %}{% for m in messages %}{% if m.role == 'user' and not "
    "m.content.startswith('<tool_response>') %}{% set last.question = loop.index %}{% endif %}"
    "{% endfor %}"
) + _turns(
    _hermes("{{ f.arguments | tojson }}"),
    tools="<{{ 'tools' }}>{% for t in tools %}{{ t | tojson }}"
    "{% for key in t.function.parameters %}<{{ key }}></{{ key }}>{% endfor %}{% endfor %}",
    results=_RESULT,
).replace(
    "{% else %}{{ m.content }}",
    "{% elif m.role == 'assistant' and loop.index < last.question %}"
    "{{ m.content.split('</think>')[-1] }}{% else %}{{ m.content }}",
)
TEMPLATES = {
    "inspecting": INSPECTING,
    "qwen3": QWEN3,
    "text arguments": _turns(_hermes("{{ '' + f.arguments }}")),
    "coder": _turns(
        _each(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
            "<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n"
            "{% endfor %}</function>\n</tool_call>"
        )
    ),
    "llama": _turns(
        "{{ raise_exception('one call at a time') if m.tool_calls[1:] }}"
        + _each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    ),
    "mistral": _turns(
        "[TOOL_CALLS]["
        + _each(
            _NINE.replace("ID", "c.id") + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}',
            "{{ ', ' if not loop.first }}",
        )
        + "]",
        results=_MISTRAL_RESULT,
    ),
    "later mistral": _ALTERNATION
    + _turns(
        _each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", ""),
        results=_MISTRAL_RESULT,
    ),
    "strange calls": _turns(_each("CALL {{ f.name }} WITH {{ f.arguments | tojson }}")),
    "r1": _turns("", tools="", opening="<think>\n"),
    "no tools": _turns("", tools=""),
    "no system": _turns("", tools="", before="{{ raise_exception('no') if m.role == 'system' }}"),
}
