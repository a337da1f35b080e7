"""The all-to-all of plain bytes: the drop-in for torch's call, and exact mode in the frameworks.

A call checks its arguments, gathers all ranks' splits, plans, and then runs the plan's rounds.

drop_in          the public functions: all_to_all_single, all_to_all, install and uninstall
list_form        what install puts in the place of torch's all_to_all, which takes lists of tensors
functional       what install puts behind the all-to-all of torch's functional collectives
outputs_work     the Work of the list form
tiny_calls       the shortcut to torch's own call, for a group whose calls are all tiny
autograd         the differentiable all-to-all, and the route that later rows can reuse
permuted_tokens  exact mode for a framework that has already sorted its rows by expert
prepare          checks a call on all ranks, and decides whether to gather and plan it
splits           checks tensors and split sizes, and turns all ranks' splits into a traffic matrix
plan             turns a traffic matrix into a Transfer
route_selector   chooses between one hop and relays, with the cost model and the route tuner
snapshot         samples calls for the metrics
measurement      repeats a call on the stock path and on its route, for `Config.measure`
transfer         Transfer: one planned all-to-all, which can run forward or transposed
executor         this rank's copies and rounds in a relayed all-to-all
"""
