#!lua flags=no-writes
-- Reads a page of one group's entries in K.waiting, after an entry that needn't be there any more.
--
-- In:  group, limit, reverse, the last entry (empty for the first page)
-- Out: entries

local group, limit, reverse, last = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1', ARGV[4]
local HIGHEST, LOWEST = 1, 201

local entries = {}
local first_priority = string.byte(last) or (reverse and LOWEST or HIGHEST)
for priority = first_priority, reverse and HIGHEST or LOWEST, reverse and -1 or 1 do
  local lane = string.char(priority) .. group
  local from, to = '[' .. lane .. '\0', '(' .. lane .. '\1'
  if reverse then from, to = to, from end
  if string.sub(last, 1, #lane + 1) == lane .. '\0' then from = '(' .. last end
  local page = redis.call('ZRANGE', K.waiting, from, to, 'BYLEX', 'LIMIT', '0', limit - #entries,
    unpack(reverse and {'REV'} or {}))
  for _, entry in ipairs(page) do entries[#entries + 1] = entry end
  if #entries == limit then break end
end
return entries
