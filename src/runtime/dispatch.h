// Choose among a kernel's schedules, which the generated code lists in the op file's order.
#pragma once

#include <span>

#include "runtime/rules.h"
#include "runtime/session.h"

namespace ak::runtime {

template <class Args>
struct Schedule {
  int id;
  int variant;
  int (*instance)(const Device&, const Args&);  // -1 if none is built, or it cannot serve the call
  bool (*when)(const Device&, const Args&);
  int64_t (*cost)(const Device&, const Args&);  // null if its variant has none
  void (*launch)(const Session&, const Device&, const Args&, int instance);
};

// In place of the instance of a schedule that has no code, since tuned rules take all its calls.
constexpr int kAlwaysReplaced = -2;

template <class Args>
struct Replacement {
  const Schedule<Args>* old;
  const Schedule<Args>* used;
  int64_t max_cost_percent;  // of the old schedule's; 0 for no limit
  bool (*when)(const Device&, const Args&);
};

// The first schedule that serves the call wins, unless another of its variant costs less. The
// first tuned rule that holds then replaces it.
template <class Args>
void dispatch(const char* kernel, const Session& session, const Args& args,
              std::span<const Schedule<Args>> schedules, std::span<const Replacement<Args>> tuned) {
  const Device& device = session.device();
  const Schedule<Args>* best = nullptr;
  int best_instance = -1;
  int64_t best_cost = 0;
  for (const Schedule<Args>& schedule : schedules) {
    const bool pinned = schedule.id == pinned_schedule && schedule.instance(device, args) >= 0;
    if (!pinned && best && !(best->cost && best->variant == schedule.variant)) continue;
    const int instance = schedule.instance(device, args);
    if (instance == -1) continue;
    if (pinned) return schedule.launch(session, device, args, instance);
    if (!schedule.when(device, args)) continue;
    const int64_t cost = schedule.cost ? schedule.cost(device, args) : 0;
    if (best && cost >= best_cost) continue;
    best = &schedule, best_instance = instance, best_cost = cost;
  }
  for (const Replacement<Args>& rule : tuned) {
    if (rule.old != best || !rule.when(device, args)) continue;
    const int instance = rule.used->instance(device, args);
    if (instance < 0) continue;
    const int64_t limit = rule.max_cost_percent;
    if (limit && 100 * rule.used->cost(device, args) > limit * best_cost) continue;
    return rule.used->launch(session, device, args, instance);
  }
  if (best_instance < 0)
    raise_unsupported(device, kernel, "no built schedule serves these arguments");
  best->launch(session, device, args, best_instance);
}

}  // namespace ak::runtime
