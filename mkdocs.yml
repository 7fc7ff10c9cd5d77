site_name: meganeura
theme: readthedocs

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Install and choose a device: guides/install.md
  - Tutorial: tutorial.md
  - Tasks:
      - Bring a PyTorch model: guides/pytorch.md
      - Fine-tune: guides/fine-tune.md
      - Go faster: guides/faster.md
      - Use less memory: guides/memory.md
      - Resume and watch: guides/resume-and-watch.md
      - Ship: guides/ship.md
  - More guides:
      - Write a model: guides/models.md
      - Train and evaluate: guides/training.md
      - Load your data: guides/data.md
      - Language models: guides/language-models.md
      - Bring an ONNX model: guides/onnx.md
      - Debug and inspect: guides/inspect.md
  - Reference:
      - Training: reference/training.md
      - Functions: reference/functions.md
      - Layers: reference/layers.md
      - Data: reference/data.md
      - Models: reference/models.md
      - Programs: reference/programs.md
      - Commands: reference/commands.md
      - Files: reference/files.md
      - Support: reference/support.md
      - Numerics: reference/numerics.md
      - Performance: performance.md
  - Internals:
      - Architecture: architecture.md
      - The optimizer: optimizer.md
      - Extending the compiler: extending.md
