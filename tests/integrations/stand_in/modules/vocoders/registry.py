import pkgutil

from utils.hparams import hparams

from lightning_vocal.vocoder import load_vocoder

VOCODERS = {}


def register_vocoder(cls):
    VOCODERS[cls.__name__] = cls
    return cls


def get_vocoder_cls(config):
    return VOCODERS.get(config["vocoder"]) or pkgutil.resolve_name(config["vocoder"])


@register_vocoder
class NsfHifiGAN:
    def __init__(self):
        self.model = load_vocoder(hparams["vocoder_ckpt"])
        self.to_device = self.model.to

    def spec2wav_torch(self, mel, f0):
        return self.model.vocode(mel.mT, f0).flatten()
