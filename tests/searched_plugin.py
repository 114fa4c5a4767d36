"""A plugin with a backbone, and an adversary whose setting is searched. Tests load copies of it."""

import timm
from timm.models import register_model

import raybat


@register_model
def shipped_net(pretrained=False, **options):
    return timm.models.test_efficientnet(pretrained=False, **options)


def darken(anchor, target, settings):
    return (anchor.images - settings.dark_levels / 255).clamp(0, 1)


levels = raybat.Setting("dark_levels", 4, "How much darker.", gt=0, search={"low": 1, "high": 255, "log": True})
raybat.register(raybat.Adversary("darken", darken, settings=[levels]))
