#!lua flags=allow-oom
-- Begins a move across slots, unless one to the same target is under way; see lib/moves.lua.
--
-- In:  target, request, the state that the jobs must have, the latest `since` (or empty), ids
-- Out: the request's answers so far

local target, request, only, before = unpack(ARGV, 1, 4)
local ids = {unpack(ARGV, 5)}

local answers = Moves.answers(request, #ids)
for _, move in ipairs(Moves.under_way()) do
  if move.target == target then return table.concat(answers) end
end

local jobs = Moves.choose(ids, answers, only, before)
if jobs[1] then
  -- The clock's microseconds keep the numbers growing if this queue is removed and made again.
  local latest = tonumber(redis.call('HGET', K.meta, 'latest_move')) or 0
  local number = Util.text(math.max(latest + 1, clock[1] * 1000000 + clock[2]))
  redis.call('HSET', K.meta, 'latest_move', number)
  Moves.hold(jobs, number, target, request)
end
return Moves.save_answers(request, answers)
