"""Fine-tuning on addition: the data mixture, packed batches, and the training run."""
