/*
 * One host that changes hands between the region's broker and two shards.
 * `planning/shares.py` states the rules.
 *
 * Each shard serves one pool, and places and removes tasks for ever. Anything may crash between
 * any two of its steps. Either both shards have a database and one scheduler, or one has two
 * schedulers, whose reports overtake each other, and the other uses the region's database.
 * Sizes, loans, `whole_fleet` tasks, moves of entitlements and restores are left to the tests.
 */
#include "promises.pml"

#define SHARDS     2
#define MOST_TASKS 2    /* Of one shard on the host. */

/* Each guard, the promise that breaks without it, and the code that it stands for. */
#define ADMIT        1  /* tasks_own_the_host  planning/ownership.py: admit */
#define HOST_LOCK    2  /* tasks_own_the_host  store/shard/claims.py: lock_hosts */
#define CLAIM_FIRST  3  /* tasks_own_the_host  store/db/transaction.py: commit */
#define CLAIM_EPOCH  4  /* tasks_own_the_host  store/shard/host_shares.py: put */
#define EPOCH_FIRST  5  /* tasks_own_the_host  activities/exchange.py: prepare_reports */
#define AWAIT_CLAIMS 6  /* tasks_own_the_host  store/directory/homes.py: wait_for_claims */
#define SAME_EPOCH   7  /* tasks_own_the_host  activities/exchange.py: take_reports */
#define ALL_SHARES   8  /* tasks_own_the_host  store/shard/host_shares.py: recount */
#define OUTBOX       9  /* empty_host_is_free  store/broker/host_state.py: report */
#define SAME_STAMP   10 /* empty_host_is_free  store/db/outbox.py: finish_kind */
#define NEW_STAMP    11 /* empty_host_is_free  store/db/transaction.py: first_stamp */
#define ACK_EPOCH    12 /* empty_host_is_free  store/shard/host_shares.py: acknowledge */

bool tasks_own_the_host = true, empty_host_is_free = true;

#define NOBODY SHARDS

/*
 * Epochs and stamps are only ever compared for equality, and never repeat. So the model keeps, for
 * each scheduler, one bit that says whether the number that it read is still the present one. That
 * makes the states finite, and the result holds for runs of any length.
 */
typedef Shard {
    /* In the region's database. */
    bool share_has_tenants;
    bool due;                   /* The share's epoch is not the acknowledged one. */
    byte epoch_is_current;      /* One bit for each scheduler. */

    /* In the shard's database. */
    byte tasks;
    bool outbox;
    byte stamp_is_current;      /* One bit for each scheduler. */
    bool placing                /* It holds the host's row, and the lock on claims. */
};
Shard shard[SHARDS];
byte owner = NOBODY;

#define S     shard[s]
#define mine  (1 << me)

inline raise_epochs() {
    shard[0].due = true; shard[0].epoch_is_current = 0;
    shard[1].due = true; shard[1].epoch_is_current = 0
}

inline change_tasks(by) {
    S.tasks = S.tasks + by;
    S.stamp_is_current = (WITHOUT == NEW_STAMP && !S.outbox -> 3 : 0);
    S.outbox = WITHOUT != OUTBOX
}

inline claim() {
    owner = s;
    S.share_has_tenants = true;
    if
    :: WITHOUT != CLAIM_EPOCH -> raise_epochs()
    :: else -> S.due = true
    fi
}

/* `ClaimingReservations` */
proctype place(byte s) {
    bool held;
    do
    :: d_step { S.tasks < MOST_TASKS -> S.placing = true; held = S.tasks > 0 };
       if
       :: d_step { !held && unless_removed(ADMIT, owner == NOBODY || owner == s) -> claim() }
       :: held || WITHOUT == CLAIM_FIRST
       :: goto finish
       fi;
       if
       :: d_step { change_tasks(1) }
       :: skip      /* Crash. A claim stays committed. */
       fi;
finish:
       atomic { S.placing = false; held = false }
    od
}

/* A round gives back the placement of a task that has exited. */
proctype leave(byte s) {
    do
    :: d_step { S.tasks > 0 && unless_removed(HOST_LOCK, !S.placing) -> change_tasks(-1) }
    od
}

/* There, a change to the tasks and to the owner is one transaction, and nothing is reported. */
proctype in_the_regions_database(byte s) {
    do
    :: d_step { owner == NOBODY -> S.tasks = 1; claim() }
    :: d_step {
        S.tasks > 0 ->
        S.tasks = 0; S.share_has_tenants = false; owner = NOBODY; raise_epochs()
       }
    od
}

#define or_crash(step) if :: d_step { step } :: goto forget fi

inline read_epoch() { S.epoch_is_current = S.epoch_is_current | mine }

inline take_report() {
    taken = unless_removed(SAME_EPOCH, S.epoch_is_current & mine);
    if
    :: taken && (stamped || tenants != S.share_has_tenants) ->
        S.share_has_tenants = tenants;
        if
        :: !tenants && unless_removed(ALL_SHARES, !shard[1 - s].share_has_tenants) -> owner = NOBODY
        :: else
        fi;
        raise_epochs();
        read_epoch()    /* That of the copy which it gets back. */
    :: else
    fi;
    tenants = false
}

inline finish_entry() {
    S.outbox = S.outbox && !(stamped && unless_removed(SAME_STAMP, S.stamp_is_current & mine));
    S.stamp_is_current = (S.outbox -> S.stamp_is_current & ~mine : 0);
    stamped = false
}

/* `exchange_hosts`. Each line is a transaction or a statement of its own. */
proctype report(byte s, me) {
    bool stamped, tenants, taken;
    do
    :: d_step {
        S.outbox || S.due ->
        stamped = S.outbox; S.stamp_is_current = S.stamp_is_current | stamped << me
       };
       or_crash(read_epoch());
       or_crash(unless_removed(AWAIT_CLAIMS, !S.placing));
       or_crash(tenants = S.tasks > 0);
#if WITHOUT == EPOCH_FIRST
       or_crash(read_epoch());
#endif
       or_crash(take_report());
       or_crash(taken -> finish_entry());
       or_crash(S.due = !unless_removed(ACK_EPOCH, S.epoch_is_current & mine));
forget:
       atomic {
        stamped = false; tenants = false; taken = false;
        S.epoch_is_current = S.epoch_is_current & ~mine;
        S.stamp_is_current = S.stamp_is_current & ~mine
       }
    od
}

#define is_quiet(n) (!shard[n].placing && !shard[n].outbox && !shard[n].due)

proctype observe() {
    do
    :: d_step {
        /* Since there is one owner, no two pools ever have tasks on the host. */
        promise(tasks_own_the_host,
            (shard[0].tasks == 0 || owner == 0) && (shard[1].tasks == 0 || owner == 1));
        /* An empty host that has an owner always has a report still to come. */
        promise(empty_host_is_free, owner == NOBODY || shard[owner].tasks > 0 || !is_quiet(owner))
       }
    :: d_step { raise_epochs() }    /* Any other change to the host. */
    od
}

init {
    atomic {
        run place(0); run leave(0); run report(0, 0);
        if
        :: run place(1); run leave(1); run report(1, 0)
        :: run report(0, 1); run in_the_regions_database(1)
        fi;
        run observe()
    }
}
