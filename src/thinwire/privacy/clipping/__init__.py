"""The four ways to sum the clipped gradients of single rows, behind one interface, `Clipper`.

| Clipper | Suits | Works by |
|---|---|---|
| `closed_form` | the built-in linear models, on the CPU | compiled formulas, in which sparse rows stay sparse |
| `dense` | linear layers and activations | finding each row's norm without ever forming its gradient |
| `vmap` | most other modules | `torch.vmap` over the rows |
| `loop` | every module | an ordinary `backward`, row by row |

The loop defines the right result. Each of the others is used only after a probe has shown that it gives the same.
In all four, a row's gradient cannot depend on any other row, and one that fails or is not finite counts as zero. An
error or a NaN would tell the neighbours that this row was in the sample.

| File | Job |
|---|---|
| `base` | the interface. **Start here** |
| `selector` | the probe, and the choice of a clipper |
| `closed_form`, `dense` | the two that never hold a row's gradient |
| `explicit` | the two that do: the loop and `vmap` |
"""
