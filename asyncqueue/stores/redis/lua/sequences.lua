#!lua flags=no-writes
-- Reads the sequences that are named, or else the blocked ones.
--
-- In:  the most blocked ones to read; or empty, and then names
-- Out: for each that has jobs: {name, its first job, whether that has failed, how many follow}

local NO_TASK_OR_GROUP = '\0\0'

local lines = {}
for at = 2, #ARGV do lines[at - 1] = NO_TASK_OR_GROUP .. ARGV[at] end
if ARGV[1] ~= '' then
  local blocked = redis.call('ZRANGEBYSCORE', K.blocked, '-inf', '+inf', 'LIMIT', '0', ARGV[1])
  for _, id in ipairs(blocked) do
    local place = Lines.place_of(Records.placeholder(id))
    lines[#lines + 1] = place and place.line
  end
end

local found = {}
for _, line in ipairs(lines) do
  local first = Index.under(K.lines, line, '1')[1]
  if first then
    local name, id = string.sub(line, #NO_TASK_OR_GROUP + 1), Lines.id_in(line, first)
    local is_blocked = redis.call('ZSCORE', K.blocked, id) ~= false
    found[#found + 1] = {name, id, is_blocked, Index.count_under(K.lines, line) - 1}
  end
end
return found
