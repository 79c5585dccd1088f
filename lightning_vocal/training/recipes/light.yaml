# A light vocoder that trains in minutes on a CPU.
#   lightning-vocal fit --recipe light --data.paths RECORDINGS --out RUN
format_version: 1
seed_everything: 0

model:
  class_path: lightning_vocal.vocoder.SingingVocoder
  init_args:
    generator:
      class_path: lightning_vocal.vocoder.SourceFilter
      init_args: {version: 2}
    generator_optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 5.0e-3, betas: [0.8, 0.99]}
    generator_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args: {T_max: 1000}
    scheduler_interval: step
    discriminator_start_step: null  # never, so none is built; `--recipe adversarial` adds one
    loss_weights: {stft: 20}
    max_grad_norm: {generator: 100}
    mel_blur_prob: 0.5
    pitch_control_prob: 0.25
    consonant_prob: 0.3
    colour_prob: 0.5

data:
  class_path: lightning_vocal.vocoder.SingingData
  init_args:
    batch_size: 4
    batches_per_epoch: 500
    gain_prob: 0.5
    pitch_shift_prob: 0.3
    pitch_shift_semitones: [-2, 7]

trainer:
  devices: 1
  max_steps: 1000
  callbacks:
    - class_path: lightning_vocal.SVSValidation
      init_args:
        at_start: true
        metrics:
          - class_path: lightning_vocal.metrics.MelDistance
          - class_path: lightning_vocal.metrics.PitchAccuracy
            init_args: {align: none}
          - class_path: lightning_vocal.metrics.Periodicity
          - class_path: lightning_vocal.training.Peak
