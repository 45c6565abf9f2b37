"""Annotations for a kernel's array parameters: the dtype and the number of axes. All are C-contiguous."""

from typing import Annotated, Any, TypeAlias

import numpy as np

U8: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.uint8]], "uint8", 1]
U16: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.uint16]], "uint16", 1]
U32: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.uint32]], "uint32", 1]
U64: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.uint64]], "uint64", 1]
I32: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.int32]], "int32", 1]
I64: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.int64]], "int64", 1]
F32: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.float32]], "float32", 1]
F64: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.float64]], "float64", 1]
U64x2: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.uint64]], "uint64", 2]
I64x2: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.int64]], "int64", 2]
F32x2: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.float32]], "float32", 2]
F64x2: TypeAlias = Annotated[np.ndarray[Any, np.dtype[np.float64]], "float64", 2]
