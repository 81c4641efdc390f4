apiVersion: v2
name: coord
description: Trains Stable Diffusion LoRAs across unequal machines
version: 0.1.0
appVersion: 0.1.0
# For gRPC probes.
kubeVersion: ">=1.27.0-0"
