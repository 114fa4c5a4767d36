"""The built-in adversaries, and the step that composes them into each method.

Settings are checked against the declarations here before torch is loaded. So their modules import it only in functions.
"""

from importlib import import_module

from raybat.config.registry import PARTS, Method
from raybat.plugins import register

register(Method("plain"))
import_module("raybat.methods.perturbations")
import_module("raybat.methods.blurs")
import_module("raybat.methods.feature_losses")
register(Method("ct1", blur="two_generators", second="fgsm"))
register(Method("ct2", blur="two_generators", second="vat"))
BUILT_IN = frozenset(PARTS)
