"""How soon the adversarial recipe's discriminator tells real crops of unheard singers from a generator's.

    python -m benchmarks.discriminator_auc TRAINING HELD_OUT [MODEL]

The generator is frozen: a stored one, or an untrained `SourceFilter`. Half of its mels are blurred, as in
the recipe. The AUC is the chance that a real crop scores above a generated one.
"""

import argparse
from itertools import islice

import torch

from lightning_vocal.vocoder import (
    SingingData,
    SingingDiscriminator,
    SingingVocoder,
    SourceFilter,
    load_vocoder,
)

STEPS, EVERY = 300, 100


@torch.no_grad()
def crops(generator, paths, count):
    data = SingingData(paths, batch_size=4, batches_per_epoch=count, val_share=0, gain_prob=0.5)
    module = SingingVocoder(generator, SingingDiscriminator([2], [1], []), mel_blur_prob=0.5)
    return [(batch, module.generate(batch)) for batch in islice(data.train_dataloader(), count)]


@torch.no_grad()
def auc(discriminator, held_out):
    def score(audio):
        return sum(maps[-1].reshape(len(audio), -1).mean(1) for maps in discriminator(audio))

    real = torch.cat([score(batch["audio"][:, None]) for batch, _ in held_out])
    fake = torch.cat([score(audio) for _, audio in held_out])
    return (real[:, None] > fake).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training")
    parser.add_argument("held_out")
    parser.add_argument("model", nargs="?")
    args = parser.parse_args()
    torch.manual_seed(0)
    generator = load_vocoder(args.model) if args.model else SourceFilter()
    training, held_out = crops(generator, args.training, STEPS), crops(generator, args.held_out, 40)
    for options in ({}, {"normalize_input": True, "initialization": "kaiming"}):
        discriminator = SingingDiscriminator((2, 3, 5), (8, 16, 32, 32), (512, 2048), 8, **options)
        module = SingingVocoder(generator, discriminator)
        optimizer, found = torch.optim.AdamW(discriminator.parameters(), 1e-3, (0.8, 0.99)), []
        for step, (batch, fake) in enumerate(training, 1):
            optimizer.zero_grad()
            sum(module.discriminator_loss(batch, fake).values()).backward()
            optimizer.step()
            if step % EVERY == 0:
                found.append(f"{auc(discriminator, held_out):.2f} at step {step}")
        print(options or "PyTorch's defaults", *found, sep="; ", flush=True)


if __name__ == "__main__":
    main()
