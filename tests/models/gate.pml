/*
 * The gate: one job with a controller, whose tasks are restarted and moved.
 *
 * Rounds overlap, and crash before or after their commit. The controller acknowledges whatever it
 * likes. Commands, launches, reports and answers are lost, late or repeated. Tasks fail and
 * recover. Lost hosts, deadlines, reloads and surge tasks are left to the simulation.
 */
#include "promises.pml"

#define SLOTS       2
#define BUDGET      1
#define GENERATIONS 3

/* Either two tasks are replaced once each, or one task is replaced twice. */
byte last_slot, last_generation;

/* Each guard, the promise that breaks without it, and the code that it stands for. */
#define JOB_LOCK     1  /* within_budget       store/shard/job_state.py: lock */
#define COUNT_DOWN   2  /* within_budget       planning/gate/state.py: down */
#define COUNT_ROUND  3  /* within_budget       planning/gate/approval.py: commit */
#define REPORT_KEY   4  /* within_budget       store/shard/reports.py: apply */
#define SERIAL       5  /* within_budget       planning/hosts.py: after_report */
#define ACKNOWLEDGED 6  /* has_consent         planning/gate/negotiation.py: _acknowledged */
#define OPEN_OFFER   7  /* has_consent         planning/gate/negotiation.py: _current */
#define SAME_DOWN    8  /* has_consent         planning/gate/negotiation.py: commit_answer */
#define COMMIT_FIRST 9  /* stop_was_approved   activities/job_control.py: round_for */
#define AWAIT_EXIT   10 /* one_task_in_a_slot  planning/gate/progress.py: _advance_stop */
#define OLDER_EXITED 11 /* one_task_in_a_slot  host/slot.py: older_exited */
#define EXIT_ORDER   12 /* one_task_in_a_slot  host/attempt.py: _run */
#define FLOOR        13 /* never_starts_again  host/slot.py: superseded */
#define LAUNCH       14 /* never_starts_again  store/shard/launches.py: launches_for */

bool within_budget = true, has_consent = true, stop_was_approved = true;
bool one_task_in_a_slot = true, never_starts_again = true;

mtype = { none, preparing, unhealthy, healthy, stopping, exited };

/* A byte that is named in the plural is a set, with one bit for each generation or slot. */
typedef Slot {
    /* In the database. */
    byte generation;
    mtype reported;
    bool moving;                /* A move is approved, and waits for the task's exit. */
    byte host[GENERATIONS];     /* A host is named after the first generation that it gets. */

    /* A command that was ever sent may arrive at any time, and any number of times. */
    byte stops;
    byte launches;              /* An agent has fetched these, and has yet to admit them. */

    /* On the hosts. */
    mtype task[GENERATIONS];
    byte floor[GENERATIONS];    /* By host. The generations below it are superseded. */

    /* Only the promises read this. */
    byte superseded_ones
};
Slot slot[SLOTS];
byte pending_ones;
bool locked;

/* The last offer, and an answer to it or to an earlier one. */
byte offered_downs, acks;
bool answer_is_current;

/* One report that a task is healthy, which is held up in the network. */
byte late_slot, late_generation;
bool late, late_is_overtaken;

/* Only the promises read these. A stopped task is down until its successor has been healthy. */
byte unreplaced_ones, reported_failures, downs_the_controller_saw;

hidden byte i, k, downs, spent;

#define bit(n)           (1 << (n))
#define has(set, n)      (((set) & bit(n)) != 0)
#define add(set, n)      set = set | bit(n)
#define drop(set, n)     set = set & ~bit(n)
#define size(set)        (has(set, 0) + has(set, 1) + has(set, 2))
#define is_live(state)   (state == unhealthy || state == healthy || state == stopping)
#define is_up(n)         (slot[n].reported == healthy && !slot[n].moving)
#define may_lock         unless_removed(JOB_LOCK, !locked)

inline count_down() {
    downs = 0;
    for (i : 0 .. last_slot) { downs = downs | (is_up(i) -> 0 : bit(i)) }; skip
}

/* Clearing what nothing will read again saves states. */
inline close_offer() {
    answer_is_current = false;
    if
    :: WITHOUT != OPEN_OFFER -> acks = 0; offered_downs = 0; downs_the_controller_saw = 0
    :: else
    fi
}

inline begin_attempt(n, on_host) {
    slot[n].host[slot[n].generation + 1] = on_host;
    slot[n].generation++;
    slot[n].reported = none;
    slot[n].moving = false
}

/* `planning/gate/round.py`. A round that has timed out may still run beside the next. */
proctype round() {
    byte approvals, failures;
    bool costs, moves;
    do
    :: d_step {     /* Lock the job, read it and decide. */
        may_lock && pending_ones ->
        locked = true;
        count_down();
        spent = (WITHOUT == COUNT_DOWN -> 0 : downs);
        failures = reported_failures;
        for (i : 0 .. SLOTS - 1) {
            if
            :: has(pending_ones, i) &&
                unless_removed(ACKNOWLEDGED, has(acks, i)) &&
                unless_removed(OPEN_OFFER, answer_is_current) &&
                unless_removed(SAME_DOWN, (downs & ~offered_downs) == 0) &&
                (!is_up(i) || size(spent) < BUDGET) ->
                promise(has_consent, has(acks, i) && (downs & ~downs_the_controller_saw) == 0);
                add(approvals, i);
                costs = costs || is_up(i);
                spent = spent | (WITHOUT == COUNT_ROUND -> 0 : bit(i));
                slot[i].stops = slot[i].stops | (WITHOUT == COMMIT_FIRST) << slot[i].generation
            :: else
            fi
        }; skip
       };
       atomic {
        if
        :: if :: moves = true :: moves = false fi;
           d_step {     /* Commit. From here on the commands may be sent, by any round. */
            approvals = approvals & pending_ones;
            unreplaced_ones = unreplaced_ones | approvals;
            promise(within_budget, !costs || size(unreplaced_ones | failures) <= BUDGET);
            for (i : 0 .. SLOTS - 1) {
                if
                :: has(approvals, i) && moves ->
                    slot[i].moving = true; add(slot[i].stops, slot[i].generation)
                :: has(approvals, i) && !moves ->
                    begin_attempt(i, slot[i].host[slot[i].generation])
                :: else
                fi
            };
            pending_ones = pending_ones & ~approvals;
            acks = acks & ~approvals;
            close_offer()
           }
        :: skip         /* Crash. */
        fi;
        locked = false; approvals = 0; failures = 0; costs = false; moves = false
       }
    od
}

/* A round makes an offer. The answer takes any time, as the next round may be any time away. */
proctype controller() {
    do
    :: atomic {
        may_lock && pending_ones ->
        d_step { close_offer(); count_down(); offered_downs = downs };
        if
        :: skip         /* Only an earlier answer arrives. */
        :: select (acks : 0 .. bit(SLOTS) - 1);
           acks = acks & pending_ones;
           downs_the_controller_saw = offered_downs;
           answer_is_current = true
        fi
       }
    od
}

#define S               slot[s]
#define FLOOR_HERE      S.floor[S.host[g]]
#define is_here(other)  (other <= S.generation && S.host[other] == S.host[g])
#define is_current      (g == S.generation)
#define lingers(other)  (other < g && is_here(other) && is_live(S.task[other]))
#define older_exited    (!lingers(0) && !lingers(1))

inline raise_floor(to) {
    FLOOR_HERE = (FLOOR_HERE < to -> to : FLOOR_HERE);
    for (k : 0 .. GENERATIONS - 1) {
        S.superseded_ones = S.superseded_ones | (is_here(k) && k < to) << k
    }; skip
}

/* Everything that happens to generation g of slot s: see `host/supervisor.py`. */
proctype attempt(byte s, g) {
    do
    /* In the database. */
    :: d_step {     /* A rollout or a drain needs the task stopped. */
        is_current && may_lock && !S.moving && !has(pending_ones, s) && g < last_generation ->
        add(pending_ones, s)
       }
    :: d_step {     /* A round takes a move to its new host. */
        is_current && may_lock && S.moving && unless_removed(AWAIT_EXIT, S.reported == exited) ->
        begin_attempt(s, g + 1)
       }

    /* Commands arrive. */
    :: d_step {     /* A start. The agent asks the server for the launch. */
        g <= S.generation && S.task[g] == none && !has(S.launches, g) &&
            unless_removed(LAUNCH, is_current && !S.moving) ->
        add(S.launches, g)
       }
    :: d_step {     /* The server's answer. */
        has(S.launches, g) ->
        drop(S.launches, g);
        S.task[g] = (S.task[g] == none -> preparing : S.task[g]);
        raise_floor(g)
       }
    :: d_step {     /* A stop. */
        has(S.stops, g) ->
        S.task[g] = (S.task[g] == none -> exited : S.task[g]);
        raise_floor(g + 1)
       }

    /* The agent acts. */
    :: d_step {
        S.task[g] == preparing && unless_removed(FLOOR, g >= FLOOR_HERE) &&
            unless_removed(OLDER_EXITED, older_exited) ->
        promise(never_starts_again, !has(S.superseded_ones, g));
        for (k : 0 .. GENERATIONS - 1) { promise(one_task_in_a_slot, !is_live(S.task[k])) };
        S.task[g] = unhealthy
       }
    :: d_step { S.task[g] == preparing && g < FLOOR_HERE -> S.task[g] = exited }
    :: d_step {
        (S.task[g] == healthy || S.task[g] == unhealthy) && g < FLOOR_HERE ->
        promise(stop_was_approved, !is_current || S.moving);
        S.task[g] = stopping
       }
    :: d_step { S.task[g] == stopping -> S.task[g] = exited }
    :: d_step { S.task[g] == exited -> S.task[g] = none }
    :: d_step {     /* After 30 days it forgets an empty slot. No launch takes that long. */
        S.host[g] == g && g < S.generation && S.host[S.generation] != g &&
            S.task[g] == none && !has(S.launches, g) &&
            (!is_here(g + 1) || S.task[g + 1] == none && !has(S.launches, g + 1)) ->
        FLOOR_HERE = 0
       }

    /* The task fails and recovers. */
    :: d_step { S.task[g] == healthy -> S.task[g] = unhealthy }
    :: d_step {
        S.task[g] == unhealthy ->
        S.task[g] = healthy;
        unreplaced_ones = unreplaced_ones & ~((is_current && !S.moving) << s)
       }

    /* Reports, which do not wait for the job's lock. */
    :: d_step {
        is_current && S.reported != exited &&
            (S.task[g] == healthy || S.task[g] == unhealthy ||
             S.task[g] == exited && unless_removed(EXIT_ORDER, older_exited)) ->
        S.reported = S.task[g];
        reported_failures = reported_failures & ~bit(s) | (S.task[g] == unhealthy) << s;
        late_is_overtaken = late_is_overtaken || late && late_slot == s && late_generation == g
       }
    :: d_step {
        !late && S.task[g] == healthy -> late = true; late_slot = s; late_generation = g
       }
    :: d_step {
        late && late_slot == s && late_generation == g ->
        if
        :: unless_removed(REPORT_KEY, is_current) && unless_removed(SERIAL, !late_is_overtaken) &&
            S.reported != exited -> S.reported = healthy
        :: else
        fi;
        reported_failures = reported_failures & ~((is_current && !late_is_overtaken) << s);
        late = false; late_is_overtaken = false; late_slot = 0; late_generation = 0
       }
    od
}

init {
    byte s, g;
    atomic {
        if
        :: last_slot = 0; last_generation = 2
        :: last_slot = 1; last_generation = 1
        fi;
        for (s : 0 .. last_slot) {
            for (g : 0 .. last_generation) {
                S.task[g] = (g == 0 -> healthy : none);
                run attempt(s, g)
            };
            S.reported = healthy
        };
        run round(); run round(); run controller()
    }
}
