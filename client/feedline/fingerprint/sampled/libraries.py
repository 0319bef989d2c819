"""What counts of libraries' data objects, whose attributes hide their content or hold paths."""

from collections.abc import Callable
from typing import Any

from feedline.fingerprint.sampling import SAMPLED_ITEMS, WHOLE_BYTES, WHOLE_ITEMS, flat_places, places
from feedline_protocol.elements import tensors

_ROWS = 16
_PROBE = "Héllo, World!  It's 2024.\n中文"


def _tensor(tensor: Any) -> list[Any]:
    outline = ["tensor", str(tensor.dtype), tuple(tensor.shape)]
    values = tensor.detach()
    if str(values.layout) != "torch.strided":
        values = values._values() if values.is_sparse else values.values()
    if values.is_quantized:
        values = values.int_repr()
    if values.device.type == "meta":
        return outline
    if values.device.type != "cpu" and values.nbytes > WHOLE_BYTES:  # so that only a sample is copied
        values = values.reshape(-1)[flat_places(values.numel(), values.element_size())]
    return [*outline, tensors.to_array(values)[0]]


def _arrow(data: Any) -> list[Any]:
    cells = len(data) * getattr(data, "num_columns", 1)
    if cells <= WHOLE_ITEMS and data.nbytes <= WHOLE_BYTES:
        return ["arrow", len(data), data.to_pylist()]
    return ["arrow", len(data), [data.slice(row, 1).to_pylist() for row in places(len(data), _ROWS)]]


def _pandas(data: Any) -> list[Any]:
    rows = data if data.size <= WHOLE_ITEMS else data.take(places(len(data), 4 * _ROWS))
    return ["pandas", data.shape, list(getattr(data, "columns", ())), rows.to_numpy(object)]


def _hugging_face(data: Any) -> list[Any]:
    # Its own fingerprint depends on paths and on the library's version.
    order = None if data._indices is None else data._indices.table
    shown = sorted(data._format_columns or data.column_names)
    return ["datasets", data.data.table, order, data._format_type, shown, data._format_kwargs]


def _tokenizer(tokenizer: Any) -> list[Any]:
    if hasattr(tokenizer, "compile"):  # from version 1; only its abridged text is cheap to get
        return ["tokenizer", repr(tokenizer.model), repr(tokenizer.normalizer), repr(tokenizer.pre_tokenizer)]
    # Padding and truncation are left out, since transformers sets them at each call.
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    tokens = [tokenizer.id_to_token(number) for number in places(size, SAMPLED_ITEMS)]
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    text = _PROBE if normalizer is None else normalizer.normalize_str(_PROBE)
    return ["tokenizer", size, tokens, text if splitter is None else splitter.pre_tokenize_str(text)]


def _compiled_tokenizer(tokenizer: Any) -> list[Any]:
    size = tokenizer.get_vocab_size()
    tokens = [tokenizer.id_to_token(number) for number in places(size, SAMPLED_ITEMS)]
    try:
        probed = list(tokenizer.encode(_PROBE).ids)
    except Exception:  # its vocabulary may have no token for unknown text
        probed = []
    return ["tokenizer", size, tokens, probed]


def _transformers(tokenizer: Any) -> list[Any]:
    size = tokenizer.vocab_size
    tokens = tokenizer.convert_ids_to_tokens(places(size, SAMPLED_ITEMS))
    settings = tokenizer.model_max_length, tokenizer.padding_side, tokenizer.truncation_side
    return ["tokenizer", size, tokens, settings]


def _image(image: Any) -> list[Any]:
    width, height = image.size
    pixels = [image.getpixel((x, y)) for x in places(width, 4) for y in places(height, 4)]
    return ["image", image.mode, image.size, pixels]


#: By package and class name, so that no library is imported.
READERS: dict[tuple[str, str], Callable[[Any], list[Any]]] = {
    ("torch", "Tensor"): _tensor,
    ("torch", "dtype"): lambda dtype: [str(dtype)],
    **{("pyarrow", name): _arrow for name in ("Table", "RecordBatch", "Array", "ChunkedArray")},
    **{("pandas", name): _pandas for name in ("DataFrame", "Series", "Index")},
    ("pandas", "Timestamp"): lambda time: [time.isoformat()],
    ("datasets", "Dataset"): _hugging_face,
    ("tokenizers", "Tokenizer"): _tokenizer,
    ("tokenizers", "CompiledTokenizer"): _compiled_tokenizer,
    ("transformers", "PreTrainedTokenizerBase"): _transformers,
    ("PIL", "Image"): _image,
}
