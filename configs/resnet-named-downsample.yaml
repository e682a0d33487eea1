# torchvision's or timm's ResNet to one whose shortcuts name their convolution and their norm.
rules:
  - rename:
      - {from: "*.downsample.0.*", to: "*.downsample.conv.*"}
      - {from: "*.downsample.1.*", to: "*.downsample.bn.*"}
