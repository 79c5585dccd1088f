# An acoustic model that trains in under an hour on one CPU core. Run it from DiffSinger's folder.
base_config: [configs/acoustic.yaml]

task_cls: lightning_vocal.integrations.diffsinger.AcousticTask
lightning_vocal: {audio_samples: 4, at_start: true}
vocoder: lightning_vocal.integrations.diffsinger.Vocoder
vocoder_ckpt: checkpoints/untrained.safetensors

dictionaries: {ja: data/pjs/raw/dictionary.txt}
datasets:
  - raw_data_dir: data/pjs/raw
    speaker: pjs
    language: ja
    test_prefixes: [pjs09, pjs100]
binary_data_dir: data/pjs/binary
hnsep: world

hidden_size: 128
enc_layers: 2
use_stretch_embed: false
backbone_args: {num_channels: 192, num_layers: 2, kernel_size: 7}
shallow_diffusion_args:
  aux_decoder_args: {num_channels: 128, num_layers: 3, dropout_rate: 0.0}
  aux_decoder_grad: 1.0
lambda_aux_mel_loss: 1.0
T_start: 0.7
T_start_infer: 0.7
sampling_steps: 10

optimizer_args: {optimizer_cls: torch.optim.AdamW, lr: 0.002}
lr_scheduler_args: {step_size: 700, gamma: 0.6}
max_batch_size: 1
max_updates: 3500
val_check_interval: 500
num_valid_plots: 1
ds_workers: 1
pl_trainer_accelerator: cpu
pl_trainer_precision: 32-true
