# A small autoregressive singer, on songs that it makes up. From the repository's root:
#   lightning-vocal fit -c examples/singer/one_device.yaml --out RUN
format_version: 1
seed_everything: 0

model:
  class_path: examples.singer.model.Singer

data:
  class_path: examples.singer.data.Songs

trainer:
  devices: 1
  max_steps: 600
  val_check_interval: 200
  check_val_every_n_epoch: null
  callbacks:
    - class_path: lightning_vocal.SVSValidation
      init_args:
        audio_samples: 16
        logged_samples: 2
        seed: 0  # its loss is random, and this makes it the same on any number of ranks
        decoder:
          class_path: examples.singer.voice.Decoder
        metrics:
          - class_path: lightning_vocal.metrics.PitchAccuracy
          - class_path: lightning_vocal.metrics.MelCepstralDistortion
          - class_path: lightning_vocal.metrics.Duration
