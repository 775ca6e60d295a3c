#!lua flags=allow-oom
-- Brings a queue into being, raises its format, and adds to the features that it uses. Those are
-- kept as sorted names with spaces between, among which `shared` stands for format 1.
--
-- In:  the store's oldest format, then features
-- Out: the features that the queue now uses, whether it is new

local is_shared = ARGV[1] == '1' and (queue.shared or not queue.exists)

local uses = {}
for name in string.gmatch(queue.uses or '', '%S+') do uses[name] = true end
for at = 2, #ARGV do uses[ARGV[at]] = true end
uses.shared = is_shared or nil

if queue.shared and not is_shared then
  -- The code of format 1 has set limits without saying so, and jobs were watched without a mark.
  local declared, override = unpack(redis.call('HMGET', K.meta, 'declared', 'override'))
  if declared or override or redis.call('EXISTS', K.parked) == 1 then uses.limits = true end
  Signals.publish('changed', '')
end

local names = {}
for name in pairs(uses) do names[#names + 1] = name end
table.sort(names)
local features = table.concat(names, ' ')
if features ~= queue.uses or is_shared ~= queue.shared or not queue.exists then
  redis.call('HSET', K.meta, 'format', is_shared and '1' or '2', 'uses', features)
end
return {features, not queue.exists}
