#!lua flags=allow-oom
-- Settles a worker's outcomes and claims its next jobs. It runs on a full server, to drain it.
--
-- A build without `upkeep` does only that. It returns nil, having changed nothing, if time has made
-- anything due or the exchange has been here before.
--
-- In:  worker, number, count, lease, the rest of the request as JSON (or empty), then outcomes
-- Out: now, {id, record...}, rejected ids, more, backlog, wait (or -1), outbox, held-back ids,
--      schedules due, prunable, peers, joined

local worker, number, count, lease = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local request = ARGV[5] ~= '' and cjson.decode(ARGV[5]) or {}
local FIRST_OUTCOME = 6
local token = worker .. ':' .. number

-- A receipt is: number, newline, rejected ids, newline, claimed ids.
local receipt = redis.call('HGET', K.receipts, worker) or '-1\n\n'
local steps_ahead = number - string.match(receipt, '^[^\n]*')
local is_due = queue.deadline <= now
if not WITH.upkeep and (is_due or steps_ahead <= 0) then return false end

local joined, peers, prunable, schedules_due = false, 0, false, false
if WITH.upkeep and request.presence then
  joined, peers = Presence.heartbeat(worker, request.presence.ttl, request.presence.info)
  prunable = Upkeep.is_prunable()
end

local records, rejected, claim = {}, {}, nil
if steps_ahead > 0 then
  rejected = Settle.outcomes(ARGV, FIRST_OUTCOME, worker)
  if WITH.upkeep and is_due then Upkeep.promote() end
  claim = Claim.take(worker, count, request.picks)
  records = Locks.acquire(claim.jobs, token, lease)
  Notifications.tell_watchers()

  local wakes_another = claim.more or claim.tell_others or request.leaving
  Notifications.after_claim(worker, claim.more, wakes_another, #claim.jobs >= count)

  local claimed = {}
  for i = 1, #claim.jobs do claimed[i] = claim.jobs[i].id end
  redis.call('HSET', K.receipts, worker,
    number .. '\n' .. table.concat(rejected, '\0') .. '\n' .. table.concat(claimed, '\0'))
  if WITH.upkeep and request.leaving then Presence.forget({worker}) end
end

-- An exchange that is further behind came from a dropped connection, and nobody awaits its answer.
if WITH.upkeep and steps_ahead <= 0 then
  claim = {more = true, look_at = math.huge, is_stopped = queue.paused}
  if USES.limits and Limits.settings().stopped_until then claim.is_stopped = true end
  if steps_ahead == 0 then
    local rejected_ids, claimed_ids = string.match(receipt, '\n(.*)\n(.*)')
    local ids, tokens = Util.split(claimed_ids), {}
    for i = 1, #ids do tokens[i] = token end
    rejected, records = Util.split(rejected_ids), Locks.renew(ids, tokens, lease)
  end
end

local look_at, outbox = queue.deadline, false
if WITH.upkeep and is_due then look_at, schedules_due = Upkeep.plan() end
look_at = math.min(look_at, claim.look_at)
if USES.callbacks then outbox = redis.call('EXISTS', K.outbox) == 1 end

local backlog = not claim.is_stopped and (claim.left_jobs or redis.call('EXISTS', K.waiting) == 1)
local wait = look_at < Contract.FAR_FUTURE and math.max(0, look_at - now) or -1
return {
  now, records, rejected, claim.more, backlog, wait, outbox, claim.held_back or false,
  schedules_due, prunable, peers, joined,
}
