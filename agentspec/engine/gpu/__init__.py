"""The engine on an NVIDIA card. All but the capture of graphs also runs on a CPU, which is how it is tested."""
