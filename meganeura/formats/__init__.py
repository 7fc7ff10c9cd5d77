"""Files that layers and models share: `files` reads and writes JSON and safetensors, and `config` checks settings."""
