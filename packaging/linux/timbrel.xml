<?xml version="1.0" encoding="UTF-8"?>
<mime-info xmlns="http://www.freedesktop.org/standards/shared-mime-info">
  <mime-type type="application/x-safetensors">
    <comment>Model or adapter (safetensors)</comment>
    <glob pattern="*.safetensors"/>
  </mime-type>
  <mime-type type="application/x-gguf">
    <comment>Model or adapter (GGUF)</comment>
    <glob pattern="*.gguf"/>
  </mime-type>
</mime-info>
