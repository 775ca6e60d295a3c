#!lua flags=no-writes
-- Format 2 moved a job by putting it in the outbox, as the callback of an ending of state 'moved'.
-- Reads those among a page of a closed queue's endings, until the reply is large.
--
-- In:  the score of the last ending that was read, or 0
-- Out: that score now, {{the ending's id, the job's id, the callback}}; or nil, after the last page

if queue.format ~= CLOSED then return false end

local page = redis.call(
  'ZRANGEBYSCORE', K.outbox, '(' .. ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', '0', Contract.BATCH)
local moves, score, total = {}, nil, 0
for at = 1, #page, 2 do
  local ending = redis.call('HGET', K.endings, page[at]) or ''
  local callback, id = string.match(ending, '^(%Z*)%z(%Z*)%zmoved%z')
  if callback then moves[#moves + 1] = {page[at], id, callback} end
  score, total = page[at + 1], total + #ending
  if total >= Contract.BATCH_BYTES then break end
end
return score and {score, moves} or false
