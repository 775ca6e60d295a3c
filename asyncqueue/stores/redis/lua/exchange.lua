#!lua flags=allow-oom
-- Settles a worker's outcomes and claims its next jobs. It runs on a full server, to drain it.
--
-- In:  worker, sequence, count, lease, heartbeat's ttl (or 0), its info, leaving, the JSON of a
--      lock-expired error, then the outcomes
-- Out: now, {id, record...}, rejected ids, more, backlog, wait (or -1), schedules due, prunable,
--      peers, joined

--#include claim
--#include insert
--#include presence
--#include renew
--#include signals
--#include tidy

local worker, sequence, count, lease = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local ttl, info, leaving, lock_expired = ARGV[5], ARGV[6], ARGV[7] == '1', ARGV[8]
local wanted, FIRST_FOLLOWUP = ARGV[9], 11
local FIRST_OUTCOME = FIRST_FOLLOWUP + 3 * ARGV[10]
local token = worker .. ':' .. sequence

local MUTED_FOR, MUTED_POLL, FULL_PENALTY = 600000, 250, 60000

local function split(joined)
  local ids = {}
  for id in string.gmatch(joined, '%Z+') do ids[#ids + 1] = id end
  return ids
end

local function earliest(key)
  return tonumber(redis.call('ZRANGE', key, '0', '0', 'WITHSCORES')[2]) or math.huge
end

stamp_format()
local joined, peers, prunable = false, 0, false
if ttl ~= '0' then
  joined, peers = heartbeat(worker, ttl, info)
  prunable = math.min(earliest(K.expiry), earliest(K.window_ends)) <= now
end

-- A receipt is: sequence, newline, rejected ids, newline, claimed ids.
local receipt = redis.call('HGET', K.receipts, worker) or '-1\n\n'
local last_sequence = tonumber(string.sub(receipt, 1, string.find(receipt, '\n', 1, true) - 1))
local records, rejected, more, look_at, held_back = {}, {}, true, nil, {}

if tonumber(sequence) > last_sequence then
  local settled, claimed, wake
  settled, rejected = settle(FIRST_OUTCOME, worker)
  for at = FIRST_FOLLOWUP, FIRST_OUTCOME - 1, 3 do
    for _, id in ipairs(settled) do
      if id == ARGV[at] then insert(at + 1, at + 2) end
    end
  end
  announce(take_over_expired_locks(lock_expired))
  announce(promote_due_jobs())
  if override or declared or rescan then reopen_groups() end
  claimed, records, more, wake, look_at = claim(count, worker, token, text(now + lease), split(wanted), held_back)
  announce(settled)
  announce(claimed)

  if wake or leaving then
    redis.call('ZREM', K.idle, worker)
    wake_one()
  end
  if leaving then
    forget({worker})
  else
    redis.call('HSET', K.receipts, worker,
      sequence .. '\n' .. table.concat(rejected, '\0') .. '\n' .. table.concat(claimed, '\0'))
    -- The latest to go idle is woken first, as the likeliest to be alive; a full one, last.
    if not more then
      redis.call('ZADD', K.idle, #claimed < count and NOW or now - FULL_PENALTY, worker)
    end
  end
elseif tonumber(sequence) == last_sequence then
  local rejected_ids, claimed_ids = string.match(receipt, '\n(.*)\n(.*)')
  local ids, tokens = split(claimed_ids), {}
  for i = 1, #ids do tokens[i] = token end
  rejected, records = split(rejected_ids), renew(ids, tokens, lease)
end -- otherwise it is a straggler from a dropped connection, and nobody awaits the answer

local tick = earliest(K.ticks)
look_at = math.min(
  look_at or math.huge, earliest(K.scheduled), earliest(K.active),
  (override or declared) and earliest(K.throttled) or math.huge,
  tick > now and tick or math.huge,
  rescan and now or math.huge,
  muted_at and now - muted_at < MUTED_FOR and now + MUTED_POLL or math.huge)

local function flag(value)
  return value and 1 or 0
end

return {
  now, records, rejected, flag(more), paused and 0 or redis.call('EXISTS', K.waiting),
  look_at == math.huge and -1 or math.max(0, look_at - now),
  flag(tick <= now), flag(prunable), peers, flag(joined), held_back,
}
