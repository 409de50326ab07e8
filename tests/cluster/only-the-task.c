// Loaded into slurmd. Under proctrack/cgroup, any signal but SIGKILL reaches a step's task and none of its children.
#include <signal.h>

int killpg(pid_t group, int number) {
    return kill(number == SIGKILL || number == 0 ? -group : group, number);
}
