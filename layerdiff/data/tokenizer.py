"""Text to a language model's tokens and back, by a `tokenizer.json`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from layerdiff.core.errors import InputError
from layerdiff.core.options import TOKENIZER_FILE
from layerdiff.data.files import existing, head


class Tokenizer:
    """`path` is the file, or the folder that holds it. Text is neither padded nor cut, whatever the file says."""

    def __init__(self, path: Any) -> None:
        import tokenizers

        found = existing(path, "tokenizer")
        self.file = found / TOKENIZER_FILE if found.is_dir() else found
        if not self.file.exists():
            raise InputError(
                f"{path} holds no {TOKENIZER_FILE}. transformers writes one: "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
            )
        head(self.file)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(self.file))
        except Exception as error:  # it raises no finer kind
            raise InputError(f"{self.file} is no tokenizer ({error}). Give the model's {TOKENIZER_FILE}.") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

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
