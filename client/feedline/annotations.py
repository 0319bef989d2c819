"""Argument types that pipeline files treat specially: they resolve paths against the file's folder."""

import os
from collections.abc import Sequence
from typing import Annotated, TypeAlias

PATH_MARK = "path"

PathName: TypeAlias = Annotated[str | os.PathLike[str], PATH_MARK]
PathNames: TypeAlias = Annotated[str | os.PathLike[str] | Sequence[str | os.PathLike[str]], PATH_MARK]
