# Turns float8 or MXFP4 weights into bfloat16, by the quantization_config in config.json.
rules:
  - dequantize: {match: "*", to: bfloat16}
