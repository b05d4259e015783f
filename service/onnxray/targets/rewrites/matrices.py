"""Rewrites of matrix products."""

import math

from onnxray.targets.rewrites.table import Site, Tensor, require, reshape, rewrite


def _scaled(site: Site, tensor: Tensor, factor: float) -> Tensor:
    require(factor == 1 or "float" in tensor.dtype)
    return tensor if factor == 1 else site.op("Mul", tensor, factor)


def _product(site: Site, is_matrix: bool = False) -> Tensor:
    """Returns alpha times the product of the first two inputs, each transposed if its flag says so."""
    factors, alpha = [], site.setting("alpha", 1)
    for matrix, flag in zip(site.inputs, ("transA", "transB"), strict=False):
        if site.setting(flag, 0) and (rank := 2 if is_matrix else matrix.rank) > 1:
            matrix = site.op("Transpose", matrix, perm=[*range(rank - 2), rank - 1, rank - 2])
        factors.append(matrix)
    a, b = factors
    if a.dtype == "float16" and abs(alpha) < 1:  # The product could overflow before it is scaled down.
        return site.op("MatMul", _scaled(site, a, alpha), b)
    return _scaled(site, site.op("MatMul", a, b), alpha)


@rewrite("Gemm", "MatMul Add")
def gemm(site: Site) -> Tensor:
    product, bias = _product(site, is_matrix=site.opset < 29), site.optional(2)
    if bias is None or site.setting("beta") == 0:
        return product
    return site.op("Add", product, _scaled(site, bias, site.setting("beta")))


@rewrite("com.microsoft::FusedMatMul", "Transpose MatMul Mul")
def fused_matmul(site: Site) -> Tensor:
    require(not site.setting("transBatchA", 0) and not site.setting("transBatchB", 0))
    return _product(site)


@rewrite("Einsum", "MatMul Transpose Reshape", "Write it with MatMul, Transpose and Reshape.")
def einsum(site: Site) -> Tensor:
    """Covers a transposition, and a product of two tensors in which no letter repeats within one."""
    terms, result = _letters(site)
    if len(terms) == 1:
        require(set(terms[0]) == set(result))
        return _arranged(site, site.inputs[0], terms[0], result)
    require(len(terms) == 2)
    (left, right), (a, b) = terms, site.inputs
    batch = [letter for letter in left if letter in right and letter in result]
    summed = [letter for letter in left if letter in right and letter not in result]
    rows = [letter for letter in left if letter not in right]
    columns = [letter for letter in right if letter not in left]
    require(set(batch + rows + columns) == set(result))
    arranged_a = _arranged(site, a, left, batch + rows + summed)
    arranged_b = _arranged(site, b, right, batch + summed + columns)
    if len(rows) == len(summed) == len(columns) == 1:
        product = site.op("MatMul", arranged_a, arranged_b)
    else:
        size = dict(zip(left, a.shape, strict=True))
        require(
            all(size.setdefault(letter, each) == each for letter, each in zip(right, b.shape, strict=True))
        )
        leading = [size[letter] for letter in batch]
        m, k, n = (math.prod(size[letter] for letter in group) for group in (rows, summed, columns))
        product = site.op(
            "MatMul", reshape(site, arranged_a, leading, [m, k]), reshape(site, arranged_b, leading, [k, n])
        )
        product = reshape(site, product, [size[letter] for letter in batch + rows + columns])
    return _arranged(site, product, batch + rows + columns, result)


def _letters(site: Site) -> tuple[list[list[str]], list[str]]:
    """Returns a name for each axis of each input and of the output. An ellipsis becomes digits."""
    equation = site.setting("equation").replace(" ", "")
    written, arrow, result = equation.partition("->")
    terms, longest = [], ""
    for term, tensor in zip(written.split(","), site.inputs, strict=True):
        count = tensor.rank - len(term.replace("...", ""))
        digits = "9876543210"[10 - count :]
        longest = max(longest, digits, key=len)
        terms.append(list(term.replace("...", digits)))
        require(len(set(terms[-1])) == tensor.rank)
    if not arrow:
        result = "..." + "".join(
            sorted(each for each in written if each.isalpha() and written.count(each) == 1)
        )
    return terms, list(result.replace("...", longest))


def _arranged(site: Site, tensor: Tensor, letters: list[str], wanted: list[str]) -> Tensor:
    if letters == wanted:
        return tensor
    return site.op("Transpose", tensor, perm=[letters.index(letter) for letter in wanted])
