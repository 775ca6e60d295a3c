#!lua flags=allow-oom
-- Moves jobs to a queue in the same slot. It is given the target's keys, and then the source's.
--
-- In:  request, the state that the jobs must have, the latest `since` (or empty), ids
-- Out: the request's answers so far; see lib/moves.lua

local request, only, before = unpack(ARGV, 1, 3)
local ids = {unpack(ARGV, 4)}

if not queue.exists then return redis.error_reply('QUEUEUSES') end

-- Makes the other queue the one that every function works on.
local other = {}
local function switch_queues()
  Notifications.send()
  local half = #KEYS / 2
  for i = 1, half do KEYS[i], KEYS[half + i] = KEYS[half + i], KEYS[i] end
  queue, other = other, queue
end

switch_queues()
local format, uses, deadline = unpack(redis.call('HMGET', K.meta, 'format', 'uses', 'deadline'))
if format ~= Build.FORMAT then return string.rep(Moves.CHANGED, #ids) end
queue.exists, queue.uses, queue.deadline = true, uses, tonumber(deadline) or 0
local answers = Moves.answers(request, #ids)
local jobs = Moves.choose(ids, answers, only, before)

switch_queues()
local moved = {}
for _, job in ipairs(jobs) do
  local has_arrived = Copies.add(job.copy)
  answers[job.index] = has_arrived and Moves.MOVED or Moves.TAKEN
  if has_arrived then moved[#moved + 1] = job end
end

switch_queues()
Erase.on_request(moved)
Journal.sweep()
Notifications.send()
return Moves.save_answers(request, answers)
