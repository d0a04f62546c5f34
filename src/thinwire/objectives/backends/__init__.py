"""The five ways to compute the local agents' gradients of a module, behind one interface, `Backend`.

| Back end | Suits | Works by |
|---|---|---|
| `closed_form` | the built-in linear models, on the CPU | compiled formulas, in which sparse rows stay sparse |
| `chain` | small chains of common layers under cross-entropy, on the CPU | one compiled loop |
| `dense` | linear layers and activations, under any loss | one batched product for each layer |
| `vmap` | most other modules, if they draw no random numbers | `torch.vmap` over the agents |
| `loop` | every module | an ordinary `backward`, agent by agent |

The loop runs the *replica*, which is a real copy of the user's module, so it defines the right result. The other four
are quicker. Each of them is used only after a *probe* has shown, on a few rows, that it gives the replica's result.
The selector tries them in the order above.

| File | Job |
|---|---|
| `base` | the interface, and the `Workload` that all back ends share. **Start here** |
| `selector` | the one place that chooses a back end |
| `probe` | comparing a back end with the replica |
| `closed_form`, `chain`, `dense`, `vmap`, `loop` | the back ends |
| `vmap_layers` | replacements for the layers that `torch.vmap` runs wrongly or slowly |

To add a back end, subclass `StackedBackend`, give it a `name` and an `on_batch`, and try it in
`BackendSelector._choose`.
"""
