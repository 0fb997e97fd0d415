"""What `parallelize(model, mesh, train=True)` adds: gradients, the loss, and Trainers."""
