"""Text to a language model's tokens and back, by a `tokenizer.json`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from layerdiff.core.errors import InputError
from layerdiff.core.options import TOKENIZER_FILE
from layerdiff.data.files import existing, head


def _load(file: Path) -> Any:
    """From tokenizers 1.0 on, a tokenizer is compiled before use. transformers keeps many users on an earlier one."""
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_file(str(file))
    if hasattr(loaded, "compile"):
        loaded.padding = loaded.truncation = None
        return loaded.compile()
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


class Tokenizer:
    """`path` is the file, or the folder that holds it. Text is neither padded nor cut, whatever the file says."""

    def __init__(self, path: Any) -> None:
        found = existing(path, "tokenizer")
        self.file = found / TOKENIZER_FILE if found.is_dir() else found
        if not self.file.exists():
            raise InputError(
                f"{path} holds no {TOKENIZER_FILE}. transformers writes one: "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
            )
        head(self.file)
        try:
            self._tokenizer = _load(self.file)
        except Exception as error:  # it raises no finer kind
            raise InputError(f"{self.file} is no tokenizer ({error}). Give the model's {TOKENIZER_FILE}.") from None

    def encode(self, text: str) -> list[int]:
        try:
            return self._tokenizer.encode(text).ids
        except Exception as error:
            raise InputError(f"{self.file} cannot encode the prompt ({error}). Give other text.") from None

    def decode(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)


def tokenizer_beside(model: Any) -> Path | None:
    """Exporters leave it in the model's folder, or above an `onnx/` folder."""
    if not isinstance(model, str | Path):
        return None
    folder = Path(model).expanduser().absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((each for each in folders if (each / TOKENIZER_FILE).is_file()), None)
