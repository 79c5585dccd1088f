# A light vocoder that trains in minutes on a CPU, much as the demo does.
#   lightning-vocal fit --recipe light --data.paths RECORDINGS --out RUN
format_version: 1
seed_everything: 0

model:
  class_path: lightning_vocal.vocoder.SingingVocoder
  init_args:
    generator:
      class_path: lightning_vocal.vocoder.HarmonicNoise
    discriminator:
      class_path: lightning_vocal.vocoder.SingingDiscriminator
      init_args:
        periods: [2, 3, 5]
        period_channels: [8, 16, 32, 32]
        resolutions: [512, 2048]
        resolution_channels: 8
    generator_optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 4.0e-3, betas: [0.8, 0.99]}
    discriminator_optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-3, betas: [0.8, 0.99]}
    generator_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args: {T_max: 1000}
    scheduler_interval: step
    discriminator_start_step: 100

data:
  class_path: lightning_vocal.vocoder.SingingData
  init_args:
    batch_size: 4
    batches_per_epoch: 200
    gain_prob: 0.5

trainer:
  devices: 1
  max_steps: 1000
  callbacks:
    - class_path: lightning_vocal.SVSValidation
      init_args:
        metrics:
          - class_path: lightning_vocal.metrics.MelDistance
          - class_path: lightning_vocal.metrics.PitchAccuracy
            init_args: {align: none}
