"""Distillation methods: the losses between a student and its teacher's stored outputs."""
