//! Every service and the operator's commands, in one program.
