"""The letter case of the words that ONNX's attributes take. A rule in another case would match no node."""

from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.targets.spec import Scalar

# Every other word that these attributes take is in lower case.
_WORDS_WITH_CAPITALS = {
    "activations": (
        *("Affine", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "ScaledTanh", "Sigmoid", "Softplus"),
        *("Softsign", "Tanh", "ThresholdedRelu"),
    ),
    "approximate": (),
    "auto_pad": ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID"),
    "case_change_action": ("LOWER", "NONE", "UPPER"),
    "coordinate_transformation_mode": (),
    "direction": ("LEFT", "RIGHT"),
    "keep_aspect_ratio_policy": (),
    "mode": ("CRD", "DCR", "IDF", "TF", "TFIDF"),
    "nearest_mode": (),
    "padding_mode": (),
    "reduction": (),
    "round_mode": (),
}


def attribute_word(operator: str, attribute: str, word: Scalar) -> Scalar:
    """Returns `word` as ONNX spells it, or as it is if the attribute takes no fixed set of words."""
    if not isinstance(word, str):
        return word
    if not operator.startswith(f"{DEFAULT_DOMAIN}::") or attribute not in _WORDS_WITH_CAPITALS:
        return word
    spellings = {each.lower(): each for each in _WORDS_WITH_CAPITALS[attribute]}
    return spellings.get(word.lower(), word.lower())
