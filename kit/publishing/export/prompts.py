"""The run's way of prompting, as a chat template for llama.cpp and a Modelfile for Ollama."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from kit.messages import with_system

if TYPE_CHECKING:
    from kit.model.renderer import Renderer

# These stand in for the messages of a conversation, to find the text that a template puts around.
_SYSTEM, _QUESTION, _REPLY, _NEXT = (f"\ue001{name}\ue001" for name in "SQRN")
_GO_TEMPLATE = """\
{{- if .System }}{{ %s }}{{ .System }}{{ %s }}
{{- else }}{{ %s }}
{{- end }}
{{- range .Messages }}
{{- if eq .Role "user" }}{{ .Content }}{{ %s }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ %s }}
{{- end }}
{{- end }}"""
_JINJA_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})


def chat_template(renderer: Renderer, system: str, thinking: bool) -> str:
    """Return the model's template, with the run's system prompt for a chat that brings none."""
    template, lines = str(renderer.tokenizer.get_chat_template()), []
    if "enable_thinking" in template:  # llama.cpp would otherwise turn it on
        lines.append(f"set enable_thinking = {str(thinking).lower()}")
    if system:
        text = f'"{system.translate(_JINJA_ESCAPES)}"'
        opened = f'[{{"role": "system", "content": {text}}}] + messages'
        joined = [{"role": "user", "content": f"{_SYSTEM}\n\n{_QUESTION}"}]
        if renderer.render(joined) == renderer.render(
            with_system(_QUESTION, _SYSTEM)
        ):  # it has no such role
            first = f'{text} + "\\n\\n" + messages[0]["content"]'
            opened = f'[{{"role": "user", "content": {first}}}] + messages[1:]'
        lines += ['if messages[0]["role"] != "system"', f"set messages = {opened}", "endif"]
    return "".join(f"{{% {line} %}}\n" for line in lines) + template


def modelfile(renderer: Renderer, file: str, system: str, context: int, max_new_tokens: int) -> str:
    """Ollama's templates are in Go's language, so this one is made from what the model's writes."""
    opening, _, asking = renderer.render(with_system(_QUESTION, system)).partition(_QUESTION)
    head = renderer.render(with_system(_QUESTION, _SYSTEM)).partition(_QUESTION)[0]
    before_system, _, after_system = head.partition(_SYSTEM)
    turns = [("user", _QUESTION), ("assistant", _REPLY), ("user", _NEXT)]
    conversation = renderer.render([{"role": role, "content": text} for role, text in turns])
    between = conversation.partition(_REPLY)[2].partition(_NEXT)[0]
    texts = (before_system, after_system, opening, asking, between)
    lines = [f"FROM ./{file}", f'TEMPLATE """{_GO_TEMPLATE % tuple(map(_go_string, texts))}"""']
    # A Modelfile has no escapes. A system prompt that its quotes can't hold is left to `opening`.
    if system and system.replace("\n", "").isprintable() and not re.search('"""|^"|"$', system):
        lines.append(f'SYSTEM """{system}"""')
    # Ollama would otherwise sample, and penalise a reply for the words that its prompt has used.
    values = {
        "temperature": 0,
        "repeat_penalty": 1,
        "num_ctx": context,
        "num_predict": max_new_tokens,
    }
    lines += [f"PARAMETER {name} {value}" for name, value in values.items()]
    return "\n".join(lines) + "\n"


def _go_string(text: str) -> str:
    """Return a string literal. No quote within it can end the Modelfile's own."""

    def escaped(character: str) -> str:
        if character.isprintable() and character not in '"\\':
            return character
        return r"\n" if character == "\n" else f"\\U{ord(character):08x}"

    return '"' + "".join(map(escaped, text)) + '"'
