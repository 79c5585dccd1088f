# Goes on top of nsf_hifigan, to adapt a vocoder that you already have to your own recordings.
#   lightning-vocal fit --recipe nsf_hifigan --recipe finetune \
#     --model.warm_start OPENVPI_FOLDER --data.paths RECORDINGS --out RUN
format_version: 1
model:
  init_args:
    warm_start: OPENVPI_FOLDER  # or a checkpoint, or an export
    generator: null  # the network and its mel are those of warm_start
    warm_start_discriminator: auto  # a training checkpoint's is taken over; otherwise a new one starts
    pitch_control_prob: 0.4  # as openvpi fine-tunes
    generator_optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-5, betas: [0.8, 0.99], weight_decay: 0.0}
    # A new discriminator learns at the full rate, and the generator barely moves until it has.
    # For one that was taken over, add --model.discriminator_optimizer.lr 1e-5.
    generator_scheduler:
      class_path: torch.optim.lr_scheduler.LinearLR
      init_args: {start_factor: 0.01, total_iters: 2000}
    discriminator_scheduler: null
    scheduler_interval: step
    ema_decay: 0.99

data:
  init_args:
    batches_per_epoch: 500
    pitch_shift_prob: 0

trainer:
  max_steps: 10000
