site_name: lightning_vocal
site_description: Train, listen to and score singing-voice models and GAN vocoders with PyTorch Lightning.
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_unknown_params: false}
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/vocoder.md
      - tutorials/diffsinger.md
      - tutorials/validation.md
      - tutorials/existing.md
      - tutorials/gan.md
      - tutorials/results.md
  - Your own model:
      - validation.md
      - gan.md
      - recipes.md
      - espnet.md
      - diffsinger.md
      - strategies.md
      - cluster.md
  - The vocoder:
      - vocoder.md
      - data.md
      - cli.md
      - vocode.md
      - export.md
  - Scores:
      - metrics.md
      - evaluate.md
      - table.md
      - listening.md
      - scores.md
  - Pitch and voice:
      - pitch.md
      - segment.md
      - inference.md
  - Reference:
      - troubleshooting.md
      - formats.md
      - windows.md
      - gpu.md
      - architecture.md
      - development.md
  - API:
      - api/training.md
      - api/vocoder.md
      - api/audio.md
      - api/metrics.md
      - api/inference.md
