"""Which of a GGUF file's tokens llama.cpp takes for control tokens, and for the end of a reply."""

from gguf import TokenType

from ..tokens.table import AddedFlags

# A file names only one or two of the tokens that end a reply, so the rest are known by their text.
END_TEXTS = frozenset(
    (
        *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<eos>", "<turn|>"),
        *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>", "<|tool_response>"),
        *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<end_of_utterance>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    )
)
_INFILL_TEXTS = frozenset(
    (
        *(
            form.format(part)
            for form in ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>")
            for part in ("prefix", "suffix", "middle")
        ),
        *(f"<\uff5cfim▁{part}\uff5c>" for part in ("begin", "hole", "end")),
        *(f"{lead}<{part}>" for lead in ("", "▁") for part in ("PRE", "SUF", "MID")),
    )
)
_HARMONY_TEXTS = frozenset(("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"))


def added_tokens(pieces: list[str], kinds: list[int], model_name: str) -> dict[int, AddedFlags]:
    texts, shown = set(pieces), _HARMONY_TEXTS
    if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
        shown |= {"<|end|>"}  # which then ends only a part of the reply
    is_phi3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    controls = END_TEXTS | _INFILL_TEXTS | ({"</s>"} if is_phi3 else set())
    control_kinds = {TokenType.CONTROL, TokenType.UNKNOWN}
    added = {}
    for token, (piece, kind) in enumerate(zip(pieces, kinds, strict=False)):
        is_control = (kind in control_kinds or piece in controls) and piece not in shown
        if piece and (is_control or kind == TokenType.USER_DEFINED or piece in shown):
            strips = is_phi3 and piece not in ("<unk>", "<s>", "<|endoftext|>")
            added[token] = AddedFlags(is_control, rstrip=strips)
    return added


def end_tokens(pieces: list[str], added: dict[int, AddedFlags]) -> list[int]:
    """`</s>` can be plain HTML, so it counts only where the file makes it a control token."""
    ends = END_TEXTS | {"</s>"}
    return [token for token, how in added.items() if how.special and pieces[token] in ends]
