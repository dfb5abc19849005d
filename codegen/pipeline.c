#include "codegen/plan.h"
bool schedule_pipeline(Plan *plan) { return error_at(plan->diag, (Pos){0}, "pipelines are not supported yet"); }
void keep_across_turns(Plan *plan, int stage) { (void)plan, (void)stage; }
