"""An accelerator emulated on the CPU, which counts its memory and refuses to mix devices."""
