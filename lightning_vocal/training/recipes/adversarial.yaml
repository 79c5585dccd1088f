# Goes on top of light, to add a small discriminator and the adversarial losses. A step takes twice as long.
#   lightning-vocal fit --recipe light --recipe adversarial --data.paths RECORDINGS --out RUN
format_version: 1
model:
  init_args:
    discriminator:
      class_path: lightning_vocal.vocoder.SingingDiscriminator
      init_args:
        periods: [2, 3, 5]
        period_channels: [8, 16, 32, 32]
        resolutions: [512, 2048]
        resolution_channels: 8
        normalize_input: true
        initialization: kaiming
    discriminator_optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-3, betas: [0.8, 0.99]}
    discriminator_start_step: 15
