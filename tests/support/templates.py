"""Chat templates of our own, each with the habits of a real family's."""

import functools
import re

from transformers import AutoTokenizer

from spmd_rl.config import ModelConfig
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.model.families import find_model

from support import tiny

_CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"

# Reasoning, inline or under its own key, stays only after the user's last turn. Results are turns of the user.
QWEN3 = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>{{ m.content }}</tool_response>"
    "{% elif m.role != 'assistant' %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% else %}<|im_start|>assistant\n"
    "{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}"
    "{% if not messages[loop.index:] | selectattr('role', 'eq', 'user') | list and (loop.last or thought) %}"
    "<think>\n{{ thought.strip('\\n') }}\n</think>\n\n{% endif %}{{ parts[-1].lstrip('\\n') }}" + _CALLS + "{% endif %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
# Only the last system message, at the top. No reasoning in any turn, yet the prompt opens a thought. No tools.
R1 = (
    "{{ bos_token }}{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
    "{% for m in messages %}{% if m.role == 'user' %}<User>{{ m.content }}"
    "{% elif m.role == 'assistant' %}<Assistant>{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<Assistant><think>\n{% endif %}"
)
# Its switch is `thinking`. It closes the reasoning before every reply but one that is marked as a prefix.
DEEPSEEK_V31 = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}<User>{{ m.content }}"
    "{% else %}<Assistant>{{ '<think>' if m.prefix and thinking else '</think>' }}"
    "{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<Assistant>{{ '<think>' if thinking else '</think>' }}{% endif %}"
)
# It reads reasoning from its key alone, and only in calls after the last reply. Other turns get an empty thought.
KIMI_THINKING = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}<think>"
    "{% if not messages[loop.index0:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}"
    "{{ m.reasoning_content }}{% endif %}</think>{% endif %}{{ m.content }}" + _CALLS + "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# It trims, quotes results as JSON, and writes one bare call in the place of the turn's text.
LLAMA3 = (
    "{{ bos_token }}{% if tools %}<|im_start|>system\n\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}\n\n"
    "{% if m.tool_calls %}{% if m.tool_calls[1:] %}{{ raise_exception('one call at a time') }}{% endif %}"
    '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
    "{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n\n{% endif %}"
)
# The system message joins the user's turn only if that is the last message. Ids have nine characters. No header.
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}"
    "{% if tools and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}"
    "[INST]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{% if c.id is not defined or c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ", " if not loop.last }}{% endfor %}]{{ eos_token }}'
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% elif m.role == 'tool' %}"
    "{% if m.tool_call_id | length != 9 %}{{ raise_exception('a result needs its id') }}{% endif %}"
    '[TOOL_RESULTS]{"content": {{ m.content }}, "call_id": "{{ m.tool_call_id }}"}[/TOOL_RESULTS]'
    "{% endif %}{% endfor %}"
)
# It cannot do without `tools`, as Hermes's for tool use.
NEEDS_TOOLS = (
    "<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }};{% endfor %}<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<TOOLCALL>[{{ c.function | tojson }}]</TOOLCALL>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# No token ends a turn: the model stops with the next one's header.
GLM = (
    "{{ bos_token }}{% if tools %}<|system|>\n{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}{% if messages[loop.index0 - 1].role != 'tool' %}<|observation|>{% endif %}"
    "{{ '\\n<tool_response>\\n' + m.content }}\n</tool_response>"
    "{% elif m.role != 'assistant' %}<|{{ m.role }}|>\n{{ m.content }}"
    "{% else %}{% set parts = m.content.split('</think>') %}<|assistant|>\n<think>"
    "{% if not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "{{ m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') }}{% endif %}</think>"
    "{{ parts[-1] }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}"
    "</tool_call>{% endfor %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Channels, with reasoning from `thinking` alone. A turn ends in one of three tokens, and a result is named by its call.
# It shows only a turn's first call, and text beside that as reasoning.
HARMONY = (
    "{% set called = namespace(name=none) %}"
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% set is_last = loop.last and not add_generation_prompt %}{% if m.role == 'assistant' %}"
    "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('text or a thought') }}{% endif %}"
    "{% set thought = m.thinking or (m.tool_calls and m.content) %}{% if thought and (is_last or m.tool_calls) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}"
    "{% set called.name = m.tool_calls[0].function.name if m.tool_calls else none %}<|start|>assistant"
    "{% if m.tool_calls %}{{ ' to=functions.' + called.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if is_last else '<|end|>' }}{% endif %}"
    "{% elif m.role == 'tool' %}{% if not called.name %}{{ raise_exception('a result needs a call') }}{% endif %}"
    "<|start|>functions.{{ called.name }} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# The user and the model must take turns. A system message opens the first turn. No tools.
GEMMA3 = (
    "{{ bos_token }}{% set opening = messages[:1] | selectattr('role', 'eq', 'system') | list %}"
    "{% for m in messages[opening | length:] %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('the two must take turns') }}{% endif %}"
    "<|im_start|>{{ loop.cycle('user', 'model') }}\n{{ opening[0].content + '\n\n' if opening and loop.first }}"
    "{{ m.content | trim }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>model\n{% endif %}"
)
# Only the first message may be the system's. Calls are XML, whose values have no quotes.
QWEN35 = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('the system speaks first') }}{% endif %}"
    "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>{{ m.content }}</tool_response>"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call><function={{ c.function.name }}>"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    "</function></tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Results lie within the model's turn, before its text, and take their names from their calls' ids. A result's pictures
# follow all of its text. Reasoning is on a channel, which a prompt without thinking opens and closes.
GEMMA4 = (
    "{% macro value(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, v in x | dictsort %}{{ k }}:{{ value(v) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% else %}{{ x | tojson | replace(' ', '') }}{% endif %}{% endmacro %}"
    "{% macro words(m, picture) %}{% if m.content is string %}{{ m.content | trim }}{% else %}{% for p in m.content %}"
    "{{ picture if p.type == 'image' else p.text | trim }}{% endfor %}{% endif %}{% endmacro %}"
    "{{ bos_token }}{% if tools %}<|turn>system\n{{ tools | tojson }}<turn|>\n{% endif %}"
    "{% set state = namespace(is_open=false) %}{% for m in messages %}{% if m.role != 'tool' %}"
    "{% set later = messages[loop.index:] %}"
    "{% set roles = later | map(attribute='role') | reject('eq', 'tool') | list %}"
    "{% if not state.is_open %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{% endif %}"
    "{% if m.reasoning_content and 'user' not in roles %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>"
    "{% endif %}{% for c in m.tool_calls or [] %}"
    "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>{% endfor %}"
    "{% for r in later if m.tool_calls %}{% if r.role != 'tool' %}{% break %}{% endif %}"
    "{% set own = m.tool_calls | selectattr('id', 'eq', r.tool_call_id) | list %}"
    "<|tool_response>response:{{ own[-1].function.name if own else r.name or 'unknown' }}"
    "{{ value({'value': words(r, '')}) }}<tool_response|>"
    "{% for p in r.content if p.type == 'image' %}<|image|>{% endfor %}{% endfor %}{{ words(m, '<|image|>') }}"
    "{% set is_waiting = m.tool_calls and not roles and not m.content %}"
    "{% set state.is_open = is_waiting or (m.role == 'assistant' and roles[:1] == ['assistant']) %}"
    "{% if m.tool_calls and not later %}<|tool_response>{% elif not state.is_open %}<turn|>\n{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt and not state.is_open %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"
    "{% elif add_generation_prompt and enable_thinking %}<|channel>thought\n{% endif %}"
)
_PAIRED = ("turn", "channel", "tool_call", "tool_response")
GEMMA4_TOKENS = [*(f"<|{name}>" for name in _PAIRED), *(f"<{name}|>" for name in _PAIRED), '<|"|>']
_STOPS = {GLM: ["<|user|>", "<|observation|>"], HARMONY: ["<|return|>", "<|call|>"]}
FAMILIES = {"qwen3": QWEN3, "r1": R1, "llama3": LLAMA3, "mistral": MISTRAL, "chatml": tiny.CHATML}
_MARKUP = "<think> </think> <User> <Assistant> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]"


def folders(factory):
    """For a fixture: gives a model's folder with that template, and our tokenizer for it."""

    @functools.cache
    def build(template):
        stops = _STOPS.get(template, [])
        own = [*stops, *re.findall(r"<\|\w+\|>", template)] if stops else []
        folder = tiny.write_talker(
            factory.mktemp("talker"), ["assistant user"], [*_MARKUP.split(), *dict.fromkeys(own)]
        )
        if "<|turn>" in template:
            tokenizer = AutoTokenizer.from_pretrained(folder)
            tokenizer.add_tokens(GEMMA4_TOKENS, special_tokens=True)
            tokenizer.save_pretrained(folder)
            tiny.edit_config(folder, vocab_size=len(tokenizer))
        if own:
            tiny.edit_config(folder, eos_token_id=AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(own[:2]))
        (folder / "chat_template.jinja").write_text(template)
        return folder, Tokenizer(find_model(ModelConfig(str(folder))))

    return build
