"""Loads a model's tokenizer and chat template from their files."""

import json
from pathlib import Path

import jinja2
import tokenizers
import transformers
from transformers import AutoTokenizer, PretrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained, local_folder
from spmd_rl.storage.integrity import VOCABULARY_FILES

PROBE_TEXT = "It's 12345.6 Caf\u00e9s,  don'T\n\n\t\u4e2d\u6587 x_y=[1]; \U0001f600"


def needs_own_code(folder: Path) -> bool:
    """Tell whether the tokenizer in this folder is a class of its own, which transformers lacks."""
    file = folder / "tokenizer_config.json"
    if not file.exists():
        return False
    settings = json.loads(file.read_bytes())
    return bool(settings.get("auto_map")) and not hasattr(transformers, settings.get("tokenizer_class") or "")


def load_tokenizer(model: Pretrained) -> PreTrainedTokenizerBase:
    """Load the tokenizer that the model's options name, or else the model's own, with any --model.chat-template."""
    options = model.options
    flag = f"--{model.role}.tokenizer"
    name = options.tokenizer or options.name
    if options.tokenizer is None:
        folder = model.folder
        revision = options.revision
        config = model.config
    else:
        folder = local_folder(options.tokenizer, flag)
        revision = None
        config = model.config if options.trust_remote_code else None  # or that folder's own model code would run
    if options.trust_remote_code and not Path(name).expanduser().is_dir():
        local_folder(name, flag, "*.py", revision)  # downloads its code

    # With only a config.json, transformers would hand out a tokenizer with an empty vocabulary.
    if not any((folder / file).exists() for file in VOCABULARY_FILES):
        raise UsageError(f"{name} has no tokenizer; name one with {flag}")
    try:
        tokenizer = _load_from(folder, options.trust_remote_code, config)
    except Exception as error:
        raise UsageError(f"cannot load the tokenizer of {name}: {error}") from None
    if options.chat_template is not None:
        tokenizer.chat_template = _read_template(options.chat_template)
    elif model.sees_pictures and "image" not in str(tokenizer.chat_template):
        tokenizer.chat_template = _read_processors_template(folder) or tokenizer.chat_template
    return tokenizer


def _load_from(folder: Path, is_trusted: bool, config: PretrainedConfig | None) -> PreTrainedTokenizerBase:
    """Load the class that the files name, unless that reads text differently from tokenizer.json.

    transformers builds that class around little more than the vocabulary. Where the two differ the file is right,
    since the model was trained with it.
    """
    has_own_code = needs_own_code(folder)
    if has_own_code and not is_trusted:  # or transformers would quietly take another class
        raise ValueError("it has code of its own, which runs only with --model.trust-remote-code")
    keywords = {}
    if config is not None:
        keywords["config"] = config  # so that no code is run to read it again
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted, mistral_format=False, **keywords)
    if has_own_code:
        _add_listed_tokens(tokenizer, folder)
        return tokenizer
    file = folder / "tokenizer.json"
    if not file.exists() or _agrees_with_file(tokenizer, file):
        return tokenizer
    return PreTrainedTokenizerFast.from_pretrained(folder, **tokenizer.special_tokens_map)


def _add_listed_tokens(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Kimi's class may keep the added tokens to itself. Then none would be escaped, or saved with an export."""
    listed = json.loads((folder / "tokenizer_config.json").read_bytes()).get("added_tokens_decoder", {})
    known = tokenizer.added_tokens_decoder
    for token_id, fields in listed.items():
        if int(token_id) not in known and tokenizer.convert_tokens_to_ids(fields["content"]) == int(token_id):
            tokenizer.add_tokens([tokenizers.AddedToken(**fields)])


def _agrees_with_file(tokenizer: PreTrainedTokenizerBase, file: Path) -> bool:
    stored = tokenizers.Tokenizer.from_file(str(file))
    stored.no_padding()
    stored.no_truncation()
    text = f"{PROBE_TEXT}{tokenizer.eos_token or ''}{PROBE_TEXT}"
    ids = stored.encode(text, add_special_tokens=False).ids
    return (
        tokenizer.encode(text, add_special_tokens=False) == ids
        and tokenizer.decode(ids) == stored.decode(ids, skip_special_tokens=False)
        and tokenizer.is_fast
        and _split_probe_text(tokenizer.backend_tokenizer) == _split_probe_text(stored)
    )


def _split_probe_text(backend: tokenizers.Tokenizer) -> list[str]:
    """Return the pieces within which tokens may merge."""
    text = PROBE_TEXT
    if backend.normalizer:
        text = backend.normalizer.normalize_str(text)
    if not backend.pre_tokenizer:
        return [text]
    return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]


def _read_processors_template(folder: Path) -> str | None:
    """An older model may have one template for text in its tokenizer, and the one for pictures in a file of its own."""
    file = folder / "chat_template.json"
    if not file.exists():
        return None
    return json.loads(file.read_bytes()).get("chat_template")


def _read_template(file: str) -> str:
    try:
        text = Path(file).expanduser().read_text("utf-8-sig")
        if "messages" not in text:
            raise ValueError("it is no chat template, since it never uses `messages`")
        render_jinja_template([], chat_template=text)  # compiles it
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"--model.chat-template {file:.200}, line {error.lineno}: {error}") from None
    except (OSError, ValueError, jinja2.TemplateError) as error:
        raise UsageError(f"--model.chat-template {file:.200}: {error}") from None
    return text
