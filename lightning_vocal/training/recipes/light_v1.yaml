# The light recipe of release 0.2.0, for going on with its runs. It trains a SourceFilter of version 1.
format_version: 1
seed_everything: 0

model:
  class_path: lightning_vocal.vocoder.SingingVocoder
  init_args:
    generator:
      class_path: lightning_vocal.vocoder.SourceFilter
    discriminator:
      class_path: lightning_vocal.vocoder.SingingDiscriminator
      init_args:
        periods: [2, 3, 5]
        period_channels: [8, 16, 32, 32]
        resolutions: [512, 2048]
        resolution_channels: 8
        normalize_input: true
        initialization: kaiming
    generator_optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 3.0e-3, betas: [0.8, 0.99]}
    discriminator_optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-3, betas: [0.8, 0.99]}
    generator_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args: {T_max: 1000}
    scheduler_interval: step
    # Never, as the adversarial losses gave no better vocoder in the same time. Set a step to turn them on.
    discriminator_start_step: 1000000
    loss_weights: {stft: 20}
    max_grad_norm: {generator: 100}
    mel_blur_prob: 0.5
    pitch_control_prob: 0.25

data:
  class_path: lightning_vocal.vocoder.SingingData
  init_args:
    batch_size: 4
    batches_per_epoch: 250
    gain_prob: 0.5
    pitch_shift_prob: 0.3
    pitch_shift_semitones: [-2, 7]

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
