"""The SILVA layer and its branches."""

from ..context import IdentityTerm, ZeroTerm
from .channel import (
    ChannelSelfAttentionGlobal,
    DynamicChannelLocal,
    MultiHeadChannelAttentionGlobal,
)
from .dense import SelfInteraction, StaticChannelGlobal, StimulusEncoder
from .graph import GraphAttentionLocal, GraphLocal
from .layer import SILVALayer
from .pooling import (
    GatedMeanFieldGlobal,
    MeanFieldGlobal,
    StaticMeanFieldGlobal,
    TopKGlobalAttention,
    TopKLocal,
)

__all__ = [
    "ChannelSelfAttentionGlobal",
    "DynamicChannelLocal",
    "GatedMeanFieldGlobal",
    "GraphAttentionLocal",
    "GraphLocal",
    "IdentityTerm",
    "MeanFieldGlobal",
    "MultiHeadChannelAttentionGlobal",
    "SILVALayer",
    "SelfInteraction",
    "StaticChannelGlobal",
    "StaticMeanFieldGlobal",
    "StimulusEncoder",
    "TopKGlobalAttention",
    "TopKLocal",
    "ZeroTerm",
]
