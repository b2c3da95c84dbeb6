"""The names under which PyTorch knows Plait. Every `import torch` runs this file."""

NAME = "plait"
GUARD = "PLAIT_GUARD"
REPLACE_GLOO = "PLAIT_REPLACE_GLOO"

served_names = {NAME}  # The backend names that Plait serves. replace_gloo() adds "gloo".
