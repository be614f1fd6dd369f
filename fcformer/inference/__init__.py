"""Inference with a trained model: loading, embedding, feature recovery, embeddings files and ONNX export."""
