"""The usual layer: attention and an MLP, each after a norm, and each added to the residual."""

from dataclasses import dataclass, field

from ...metadata.description import Layer
from ..program import Scope
from .attention import SelfAttention
from .experts import Mixture
from .mlp import Mlp
from .norm import normed_residual


@dataclass(frozen=True)
class PreNormBlock:
    """Its parts and the names of its norms. The defaults are Llama's."""

    attention: SelfAttention = field(default_factory=SelfAttention)
    mlp: Mlp = field(default_factory=Mlp)
    mixture: Mixture = field(default_factory=Mixture)  # in place of the MLP, in a layer that has experts
    attention_norm: str = "input_layernorm"
    mlp_norm: str | None = "post_attention_layernorm"  # None if the MLP shares the attention's

    def __call__(self, scope: Scope, layer: Layer) -> None:
        normed = normed_residual(scope / self.attention_norm, layer.norm)
        attended = self.attention.attend(scope, layer, normed)
        if not layer.parallel:
            self.attention.add_output(scope, attended)
            self.add_mlp(scope, layer)
            return
        if self.mlp_norm:
            normed = normed_residual(scope / self.mlp_norm, layer.norm)
        intermediate = self.mlp.activate(scope, layer, normed)
        self.attention.add_output(scope, attended)
        self.mlp.add_output(scope, intermediate)

    def add_mlp(self, scope: Scope, layer: Layer) -> None:
        assert self.mlp_norm
        normed = normed_residual(scope / self.mlp_norm, layer.norm)
        if layer.experts:
            self.mixture.add_to(scope.program.residual, scope, layer, normed)
        else:
            self.mlp.add_output(scope, self.mlp.activate(scope, layer, normed))
