"""Chat templates with the markup and the quirks of gpt-oss's, Gemma 4's, GLM's and Ministral's."""

_CALLS = "{% for c in m.tool_calls %}{% set f = c.function %}"
_IS_CURRENT = "'user' not in messages[loop.index:] | map(attribute='role')"

# It writes only a turn's first call, and only the first system message.
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "<|start|>developer<|message|>{{ messages[0].content if messages[0].role == 'system' }}"
    "{% for t in tools or [] %}{{ '// ' + t.function.description }}{{ t.function | tojson }}"
    "{% for p in (t.function.parameters or {}).get('properties', {}).values() %}"
    "{{ 'default: ' + p.default if p.enum and p.default is defined }}{% endfor %}{% endfor %}"
    "<|end|>{% set last = namespace() %}{% for m in messages %}"
    "{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }} to=assistant"
    "<|channel|>commentary<|message|>{{ m.content }}<|end|>"
    "{% elif m.tool_calls %}{{ raise_exception('not both') if m.content and m.thinking }}"
    "{% if m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "{% endif %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def _gemma4(results, turns):
    """Results stand in the model's turn, after its calls and ahead of its text."""
    return (
        '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
        "{{ '{' }}{% for k, own in v | dictsort %}{{ k }}:{{ value(own) }}"
        "{{ ',' if not loop.last }}{% endfor %}}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
        "{{ tools | tojson if tools }}{% set turn = namespace(is_open=false) %}"
        "{% for m in messages %}{% if " + turns + " %}"
        "{% if not turn.is_open %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}"
        "{{ '\n' }}{% endif %}{% if m.reasoning_content and " + _IS_CURRENT + " %}"
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
        + _CALLS + "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>{% endfor %}"
        "{% for r in " + results + " %}<|tool_response>{{ value(r.content or r.response) }}"
        "<tool_response|>{% endfor %}{% set turn.is_open = m.tool_calls and not m.content %}"
        "{% if not turn.is_open %}{{ m.content }}<turn|>\n{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role == 'user' %}<|turn>model\n"
        "{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}{% endif %}"
    )  # fmt: skip


def _glm(gap, opening):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        "<|{{ 'observation' if m.role == 'tool' else m.role }}|>{% if m.role == 'assistant' %}"
        "GAP<think>{{ m.reasoning_content }}</think>{% if m.content %}GAP{{ m.content }}{% endif %}"
        + _CALLS + "GAP<tool_call>{{ f.name }}GAP{% for k, v in f.arguments | items %}"
        "<arg_key>{{ k }}</arg_key>GAP<arg_value>{{ v if v is string else v | tojson }}"
        "</arg_value>GAP{% endfor %}</tool_call>{% endfor %}{% else %}{{ m.content }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% if enable_thinking is false %}"
        "GAP<think></think>{% else %}" + opening + "{% endif %}{% endif %}"
    ).replace("GAP", gap)  # fmt: skip


MINISTRAL = (
    "Draft in [THINK] and [/THINK].{{ tools | tojson if tools }}{% for m in messages %}"
    "<|turn|>{% if m.content is string %}{{ m.content }}{% else %}{% for chunk in m.content %}"
    "{{ '[THINK]' + chunk.thinking + '[/THINK]' if chunk.type == 'thinking' else chunk.text }}"
    "{% endfor %}{% endif %}" + _CALLS + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
    "{% endfor %}<|end|>{% endfor %}{{ '<|turn|>' if add_generation_prompt }}"
)
_OWN_RESULTS = (
    "messages | selectattr('tool_call_id', 'in', m.tool_calls | map(attribute='id') | list)"
)
FAMILY_TEMPLATES = {
    "harmony": HARMONY,
    "gemma4": _gemma4(_OWN_RESULTS, "m.role != 'tool'"),
    "first gemma4": _gemma4("m.tool_responses", "true"),
    "glm45": _glm("{{ '\n' }}", ""),
    "glm47": _glm("", "<think>"),
    "ministral": MINISTRAL,
}
FAMILY_MARKERS = [
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|turn>", "<turn|>"),
    *("<|tool_response>", "<tool_response|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "[THINK]", "[/THINK]"),
]
_GEMMA4 = '<|channel>thought\nHm.\n<channel|><|tool_call>call:f{a:<|"|>8<|"|>,z:7}<tool_call|>'
_GLM = (
    "Hm.</think>\n<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>8</arg_value>\n"
    "<arg_key>z</arg_key>\n<arg_value>7</arg_value>\n</tool_call>"
)
# Each model thinks "Hm." and calls f(a="8", z=7), as its template would write that.
FAMILY_REPLIES = {
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.f"
    '<|channel|>commentary json<|message|>{"a": "8", "z": 7}',
    "gemma4": _GEMMA4,
    "first gemma4": _GEMMA4,
    "glm45": f"\n<think>{_GLM}",
    "glm47": _GLM.replace("\n", ""),
    "ministral": '[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{"a": "8", "z": 7}',
}
