# The community's 44.1 kHz, 128-bin, hop-512 NSF-HiFiGAN, from scratch on one GPU.
#   lightning-vocal fit --recipe nsf_hifigan --data.paths RECORDINGS --out RUN
# The recipes multi_gpu and finetune go on top of it.
format_version: 1
seed_everything: 0

model:
  class_path: lightning_vocal.vocoder.SingingVocoder
  init_args:
    generator:
      class_path: lightning_vocal.vocoder.NSFHiFiGAN
      init_args:
        mel_spec:  # the data follows it
          sample_rate: 44100
          n_fft: 2048
          win_length: 2048
          hop_length: 512
          n_mels: 128
          f_min: 40
          f_max: 16000
        source: standard  # or mini
        channels: 512
        upsample_rates: [8, 8, 2, 2, 2]
        upsample_kernels: [16, 16, 4, 4, 4]
    discriminator:
      class_path: lightning_vocal.vocoder.SingingDiscriminator
      init_args:
        periods: [3, 5, 7, 11, 17, 23, 37]
        resolutions: [512, 1024, 2048]
        normalize_input: true  # with these two it learns from the first hundred steps
        initialization: kaiming
    generator_optimizer: &optimizer
      class_path: torch.optim.AdamW
      init_args: {lr: 2.0e-4, betas: [0.8, 0.99], weight_decay: 0.0}
    discriminator_optimizer: *optimizer
    generator_scheduler: &scheduler
      class_path: torch.optim.lr_scheduler.ExponentialLR
      init_args: {gamma: 0.995}  # each epoch of 2,000 steps
    discriminator_scheduler: *scheduler
    loss_weights: {mel: 45, feature_matching: 2, adversarial: 1}
    ema_decay: 0.999

data:
  class_path: lightning_vocal.vocoder.SingingData
  init_args:
    batch_size: 16
    crop_frames: 32
    batches_per_epoch: 2000  # so validation and checkpoints keep their pace, however much audio there is
    gain_prob: 0.5
    pitch_shift_prob: 0.25  # widens the range; set it to 0 if the data has the notes that you need
    num_workers: 4

trainer:
  devices: 1
  max_steps: 1000000
  log_every_n_steps: 100
  callbacks:
    - class_path: lightning_vocal.SVSValidation
      init_args:
        loss_weights: {generator/mel: 45, generator/feature_matching: 2}
        at_start: true
        metrics:
          - class_path: lightning_vocal.metrics.MelDistance
          - class_path: lightning_vocal.metrics.MultiResolutionSTFT
          - class_path: lightning_vocal.metrics.PitchAccuracy
            init_args: {align: none}
          - class_path: lightning_vocal.metrics.Periodicity
          - class_path: lightning_vocal.training.Peak
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint  # the latest, to resume from
      init_args: {filename: last, enable_version_counter: false}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: "best-{step}", monitor: val/mstft, save_top_k: 3}
